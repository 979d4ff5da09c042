"""Attention on torch, in its fused kernels where those can be trusted."""

from typing import Any

import torch
from torch.nn import functional

from mlxcluster.arrays.protocol import CAUSAL, Array


def attention(
    q_bhtd: Array,
    k_bhsd: Array,
    v_bhsd: Array,
    mask: Any = CAUSAL,
    scale: float | None = None,
    sinks_h: Array | None = None,
) -> Array:
    (b, h, t, d), (_, key_heads, s, _) = q_bhtd.shape, k_bhsd.shape
    sharing, scale = h // key_heads, scale or d**-0.5
    # MPS's kernels are silently wrong in several releases: for a causal mask in bfloat16
    # (pytorch#195910), for long rows (#174861), and for transposed inputs (#181133).
    if sinks_h is not None or q_bhtd.is_mps:
        return unfused(q_bhtd, k_bhsd, v_bhsd, mask, scale, sinks_h)
    if mask is CAUSAL and t == s:  # enable_gqa would need torch 2.5, and rule out a kernel.
        if sharing > 1:
            k_bhsd, v_bhsd = (x.repeat_interleave(sharing, 1) for x in (k_bhsd, v_bhsd))
        return functional.scaled_dot_product_attention(
            q_bhtd, k_bhsd, v_bhsd, is_causal=True, scale=scale
        )
    mask = _additive(mask, q_bhtd, s)
    if t == 1 and (mask is None or mask.ndim == 4):
        # Heads that share keys go in place of the positions, so that each key is read once.
        q, k, v = q_bhtd.reshape(b, key_heads, sharing, d), k_bhsd, v_bhsd
    else:  # They go along the batch, so that a CPU copies nothing.
        q = q_bhtd.reshape(b * key_heads, sharing, t, d)
        k, v = (x.flatten(0, 1)[:, None].expand(-1, sharing, -1, -1) for x in (k_bhsd, v_bhsd))
        if q.is_cuda:  # With broadcast keys, its kernel is wrong for 32n + 1 queries (#191937).
            k, v = k.contiguous(), v.contiguous()
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).reshape(b, h, t, -1)


def unfused(
    q_bhtd: Array, k_bhsd: Array, v_bhsd: Array, mask: Any, scale: float, sinks_h: Array | None
) -> Array:
    """With scores in float32."""
    (b, h, t, d), (_, key_heads, s, _) = q_bhtd.shape, k_bhsd.shape
    scores = (q_bhtd.float() * scale).reshape(b, key_heads, -1, d) @ k_bhsd.float().mT
    scores = scores.reshape(b, h, t, s)
    if (mask := _additive(mask, q_bhtd, s)) is not None:
        scores = scores + mask
    if sinks_h is not None:  # A sink takes part in the softmax, and has no value.
        scores = torch.cat([scores, sinks_h.float().reshape(1, h, 1, 1).expand(b, h, t, 1)], -1)
    weights = scores.softmax(-1)[..., :s].to(v_bhsd.dtype).reshape(b, key_heads, -1, s)
    return (weights @ v_bhsd).reshape(b, h, t, -1)


def _additive(mask: Any, q_bhtd: Array, keys: int) -> Array | None:
    """None where every key is seen."""
    if mask is not CAUSAL:
        return mask
    t = q_bhtd.shape[2]
    return q_bhtd.new_full((t, keys), -torch.inf).triu(keys - t + 1) if t > 1 else None
