"""Attention on MLX that keeps no scores of a long sequence for the backward pass.

MLX would keep those of every layer, which grow with the square of the length. Here they are made
again when the gradient needs them, for a block of queries at a time.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from mlxcluster.arrays.protocol import CAUSAL, Array
from mlxcluster.backends.mlx.setup import mx

# As `Layers.attention`.
Attend: TypeAlias = Callable[[Array, Array, Array, Any, float, Array | None], Array]

# Up to this many for a head, scores are a small part of the activations and not worth making twice.
KEPT_SCORES = 512**2
_BLOCK = 128


def fused(q: Array, k: Array, v: Array, mask: Any, scale: float, sinks: Array | None) -> Array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks)


def widened(
    attend: Attend, q: Array, k: Array, v: Array, mask: Any, scale: float, sinks: Array | None
) -> Array:
    """In float32. Qwen2's scores reach the hundreds, where bfloat16 has steps of 1 or 2."""
    wide_q, wide_k, wide_v = (x.astype(mx.float32) for x in (q, k, v))
    return attend(wide_q, wide_k, wide_v, mask, scale, sinks).astype(q.dtype)


def sparing(
    attend: Attend,
    q: Array,
    k: Array,
    v: Array,
    mask: Any,
    scale: float,
    sinks: Array | None,
) -> Array:
    queries, is_causal = q.shape[2], mask is CAUSAL
    if queries * k.shape[2] <= KEPT_SCORES or queries == 1:
        return attend(q, k, v, mask, scale, sinks)

    def part(mask: Any) -> Callable[..., Array]:
        return lambda q, k, v, *sinks: attend(q, k, v, mask, scale, sinks[0] if sinks else None)

    def vjp(inputs: tuple[Array, ...], cotangent: Array, _: Array) -> tuple[Array, ...]:
        q, k, v, *sinks = inputs
        to_q, totals = list[Array](), [mx.zeros_like(x) for x in inputs[1:]]
        for start in range(0, queries, _BLOCK):
            rows = slice(start, start + _BLOCK)
            ahead = max(queries - rows.stop, 0) if is_causal else 0
            seen = slice(k.shape[2] - ahead)
            # Or lazy MLX would start on many blocks, and many layers, at once.
            block = mx.depends(
                [q[:, :, rows], k[:, :, seen], v[:, :, seen], *sinks],
                [cotangent, *totals, *to_q[-1:]],
            )
            f = part(mask if is_causal else mask[rows])
            _, (dq, dk, dv, *to_sinks) = mx.vjp(f, block, [cotangent[:, :, rows]])
            padding = (0, 0), (0, 0), (0, ahead), (0, 0)
            terms = mx.pad(dk, padding), mx.pad(dv, padding), *to_sinks
            to_q.append(dq)
            totals = [total + term for total, term in zip(totals, terms, strict=True)]
        return mx.concatenate(to_q, 2), *totals

    forgetful = mx.custom_function(part(mask))
    forgetful.vjp(vjp)
    return forgetful(q, k, v, *([] if sinks is None else [sinks]))
