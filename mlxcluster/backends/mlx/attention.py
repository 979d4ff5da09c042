"""Causal attention on MLX that keeps no scores of a long sequence for the backward pass.

MLX would keep those of every layer, which grow with the square of the length. Here they are made
again when the gradient needs them, for a block of queries at a time.
"""

from collections.abc import Callable
from typing import TypeAlias

from mlxcluster.arrays.protocol import Array
from mlxcluster.backends.mlx.setup import mx

# Takes queries, keys and values. If there are fewer queries than keys, they are the last.
Attend: TypeAlias = Callable[[Array, Array, Array], Array]

# Up to this length, scores are a small part of the activations and not worth making twice.
KEPT_QUERIES = 512
_BLOCK = 128


def sparing(attend: Attend) -> Attend:
    def vjp(inputs: tuple[Array, ...], cotangent: Array, _: Array) -> tuple[Array, ...]:
        q, k, v = inputs
        to_q, to_k, to_v = list[Array](), mx.zeros_like(k), mx.zeros_like(v)
        for start in range(0, q.shape[2], _BLOCK):
            rows, ahead = slice(start, start + _BLOCK), max(q.shape[2] - start - _BLOCK, 0)
            seen = slice(k.shape[2] - ahead)
            # Or lazy MLX would start on many blocks, and many layers, at once.
            block = mx.depends(
                [q[:, :, rows], k[:, :, seen], v[:, :, seen]], [cotangent, to_k, to_v, *to_q[-1:]]
            )
            _, (dq, dk, dv) = mx.vjp(attend, block, [cotangent[:, :, rows]])
            padding = (0, 0), (0, 0), (0, ahead), (0, 0)
            to_q.append(dq)
            to_k, to_v = to_k + mx.pad(dk, padding), to_v + mx.pad(dv, padding)
        return mx.concatenate(to_q, 2), to_k, to_v

    forgetful = mx.custom_function(attend)
    forgetful.vjp(vjp)
    return lambda q, k, v: (attend if q.shape[2] <= KEPT_QUERIES else forgetful)(q, k, v)
