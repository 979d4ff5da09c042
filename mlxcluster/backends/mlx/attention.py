"""Attention on MLX that keeps no scores of a long sequence for the backward pass.

MLX would keep those of every layer, which grow with the square of the length. Here they are made
again when the gradient needs them, for a block of queries at a time.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from mlxcluster.arrays.protocol import CAUSAL, Array
from mlxcluster.backends.mlx.setup import mx

# As `Layers.attention`.
Attend: TypeAlias = Callable[[Array, Array, Array, Any, float, Array | None], Array]

# Up to this many for a head, scores are a small part of the activations and not worth making twice.
KEPT_SCORES = 512**2
_FORWARD_BLOCK, _BACKWARD_BLOCK = 256, 128  # In queries.


def fused(q: Array, k: Array, v: Array, mask: Any, scale: float, sinks: Array | None) -> Array:
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks)


def widened(
    attend: Attend, q: Array, k: Array, v: Array, mask: Any, scale: float, sinks: Array | None
) -> Array:
    """In float32. Qwen2's scores reach the hundreds, where bfloat16 has steps of 1 or 2."""
    wide_q, wide_k, wide_v = (x.astype(mx.float32) for x in (q, k, v))
    return attend(wide_q, wide_k, wide_v, mask, scale, sinks).astype(q.dtype)


def by_blocks(
    attend: Attend, q: Array, k: Array, v: Array, mask: Any, scale: float, sinks: Array | None
) -> Array:
    """For an `attend` that is not fused, and so would make all of a long row's scores at once."""
    if q.shape[2] <= _FORWARD_BLOCK or q.shape[2] * k.shape[2] <= KEPT_SCORES:
        return attend(q, k, v, mask, scale, sinks)
    parts = list[Array]()
    for rows, seen, own_mask in _blocks(q, k, mask, _FORWARD_BLOCK):
        # Or lazy MLX would start on many blocks at once.
        block = mx.depends([q[:, :, rows], k[:, :, seen], v[:, :, seen]], parts[-1:])
        parts.append(attend(block[0], block[1], block[2], own_mask, scale, sinks))
    return mx.concatenate(parts, 2)


def sparing(
    attend: Attend, q: Array, k: Array, v: Array, mask: Any, scale: float, sinks: Array | None
) -> Array:
    queries = q.shape[2]
    if queries * k.shape[2] <= KEPT_SCORES or queries == 1:
        return attend(q, k, v, mask, scale, sinks)

    def part(mask: Any) -> Callable[..., Array]:
        return lambda q, k, v, *sinks: attend(q, k, v, mask, scale, sinks[0] if sinks else None)

    def vjp(inputs: tuple[Array, ...], cotangent: Array, _: Array) -> tuple[Array, ...]:
        q, k, v, *sinks = inputs
        to_q, totals = list[Array](), [mx.zeros_like(x) for x in inputs[1:]]
        for rows, seen, own_mask in _blocks(q, k, mask, _BACKWARD_BLOCK):
            # Or lazy MLX would start on many blocks, and many layers, at once.
            block = mx.depends(
                [q[:, :, rows], k[:, :, seen], v[:, :, seen], *sinks],
                [cotangent, *totals, *to_q[-1:]],
            )
            _, (dq, dk, dv, *to_sinks) = mx.vjp(part(own_mask), block, [cotangent[:, :, rows]])
            padding = (0, 0), (0, 0), (0, k.shape[2] - seen.stop), (0, 0)
            terms = mx.pad(dk, padding), mx.pad(dv, padding), *to_sinks
            to_q.append(dq)
            totals = [total + term for total, term in zip(totals, terms, strict=True)]
        return mx.concatenate(to_q, 2), *totals

    forgetful = mx.custom_function(part(mask))
    forgetful.vjp(vjp)
    return forgetful(q, k, v, *([] if sinks is None else [sinks]))


def _blocks(q: Array, k: Array, mask: Any, size: int) -> Iterator[tuple[slice, slice, Any]]:
    """So many queries at a time, with the keys that they may see and the mask over those."""
    queries, keys = q.shape[2], k.shape[2]
    for start in range(0, queries, size):
        rows = slice(start, min(start + size, queries))
        if mask is CAUSAL:
            yield rows, slice(keys - queries + rows.stop), mask
        else:
            yield rows, slice(keys), mask[rows]
