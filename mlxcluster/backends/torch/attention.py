"""Attention on torch, in its fused kernels."""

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
    if mask is CAUSAL:
        if t == s and sinks_h is None:  # enable_gqa would need torch 2.5, and rule out a kernel.
            if sharing > 1:
                k_bhsd, v_bhsd = (x.repeat_interleave(sharing, 1) for x in (k_bhsd, v_bhsd))
            return functional.scaled_dot_product_attention(
                q_bhtd, k_bhsd, v_bhsd, is_causal=True, scale=scale
            )
        mask = q_bhtd.new_full((t, s), -torch.inf).triu(s - t + 1) if t > 1 else None
    if sinks_h is None and t == 1 and (mask is None or mask.ndim == 4):
        # Heads that share keys go in place of the positions, so that each key is read once.
        q = q_bhtd.reshape(b, key_heads, sharing, d)
        mixed = functional.scaled_dot_product_attention(q, k_bhsd, v_bhsd, mask, scale=scale)
        return mixed.reshape(b, h, t, -1)
    if sinks_h is None:  # Heads that share keys go along the batch, so that nothing is copied.
        q = q_bhtd.reshape(b * key_heads, sharing, t, d)
        k, v = (x.flatten(0, 1)[:, None].expand(-1, sharing, -1, -1) for x in (k_bhsd, v_bhsd))
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        return mixed.reshape(b, h, t, -1)
    # A sink takes part in the softmax, and has no value.
    scores = q_bhtd.float().reshape(b, key_heads, -1, d) @ k_bhsd.float().mT
    scores = scores.reshape(b, h, t, s) * scale
    sinks = sinks_h.float().reshape(1, h, 1, 1).expand(b, h, t, 1)
    weights = torch.cat([scores if mask is None else scores + mask, sinks], -1).softmax(-1)
    weights = weights[..., :s].to(v_bhsd.dtype).reshape(b, key_heads, -1, s)
    return (weights @ v_bhsd).reshape(b, h, t, -1)
