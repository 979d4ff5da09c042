"""Reference results for each operation of the array protocol, in float64 arithmetic.

The tests check every backend against them, and `mlxcluster doctor --self-test` a user's device.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mlxcluster.arrays.protocol import Array, Arrays, Backend, Host

TOLERANCES = {"float32": 1e-5, "bfloat16": 3e-2}
# Exact in bfloat16, so that every dtype starts from the same numbers.
X = np.random.RandomState(0).normal(size=(3, 4, 5)).astype("bfloat16").astype(np.float64)
_ROWS = np.array([2, 0, 2, 1], np.int32)
_PICKS = np.arange(12, dtype=np.int32).reshape(3, 4, 1) % 5

OPERATIONS: dict[str, tuple[Callable[[Arrays, Array], Array], Any]] = {
    "arithmetic": (lambda xp, x: (2 * x - x / 4 + 1) * x, (2 * X - X / 4 + 1) * X),
    "matmul": (lambda xp, x: x @ x[0].T, X @ X[0].T),
    "slice": (lambda xp, x: x[1:, None, ..., -2:].reshape(-1), X[1:, :, -2:].ravel()),
    "concat": (lambda xp, x: xp.concat([x, x[:, :1]], 1), np.hstack([X, X[:, :1]])),
    "unstack": (lambda xp, x: xp.concat(xp.unstack(x)[::-1]), X[::-1].reshape(12, 5)),
    "transpose": (lambda xp, x: xp.transpose(x, (2, 0, 1)), np.einsum("abc->cab", X)),
    "take": (lambda xp, x: xp.take(x, xp.asarray(_ROWS), 1), X[:, _ROWS]),
    "take_along": (
        lambda xp, x: xp.take_along(x, xp.asarray(_PICKS)),
        (X * (np.arange(5) == _PICKS)).sum(-1, keepdims=True),
    ),
    "where": (lambda xp, x: xp.where(x > 0, x, -1.0), X * (X > 0) - (X <= 0)),
    "minimum": (lambda xp, x: xp.minimum(x, -x), -abs(X)),
    "clip": (lambda xp, x: xp.clip(x, -0.5, 0.25), np.median([X, X * 0 - 0.5, X * 0 + 0.25], 0)),
    "exp": (lambda xp, x: xp.exp(x), np.e**X),
    "expm1": (lambda xp, x: xp.expm1(x), np.e**X - 1),
    "log": (lambda xp, x: xp.log(x * x + 1), np.log1p(X * X)),
    "sqrt": (lambda xp, x: xp.sqrt(x * x), abs(X)),
    "sum": (lambda xp, x: xp.sum(x[0, 0]), X[0, 0].sum()),
    "sum_axis": (lambda xp, x: xp.sum(x, 1), X.sum(1)),
    "argmax": (lambda xp, x: xp.argmax(x), X.argsort(-1)[..., -1]),
    "sort": (lambda xp, x: xp.sort(x), np.sort(X)),
    "cumsum": (lambda xp, x: xp.cumsum(x), X @ np.triu(np.ones((5, 5)))),
    "logsumexp": (lambda xp, x: xp.logsumexp(x * 64), np.logaddexp.reduce(X * 64, -1)),
    "softmax": (lambda xp, x: xp.softmax(x), np.e**X / (np.e**X).sum(-1, keepdims=True)),
    "zeros": (lambda xp, x: xp.zeros((2, 0, 3), xp.dtype(x)), np.zeros((2, 0, 3))),
}


def _windows(size: int, fill: float) -> Host:
    """Windows at stride 2 over X, a padded image of 5 channels: (1, row, column, channel, y, x)."""
    padded = np.pad(X, [(1, 1), (1, 1), (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (0, 1))[None, ::2, ::2]


def _standardized(axis: int | tuple[int, ...]) -> Host:
    return (X - X.mean(axis, keepdims=True)) / np.sqrt(X.var(axis, keepdims=True) + 0.1)


def _attended(q_td: Host, kv_td: Host) -> Host:
    weights = np.tril(np.exp(q_td @ kv_td.T / 5**0.5))
    return weights / weights.sum(1, keepdims=True) @ kv_td


_KERNEL, _SCALE, _SHIFT = X.ravel()[:40].reshape(2, 5, 2, 2), X[0, 0], X[0, 1]
_BATCH_NORM = _standardized((0, 1))[None] * _SCALE + _SHIFT, X.mean((0, 1)), X.var((0, 1), ddof=1)
# The operations that NumPy's backend lacks.
LAYERS: dict[str, tuple[Callable[[Backend, Array], Array], Any]] = {
    "relu": (lambda xp, x: xp.relu(x), X * (X > 0)),
    "gelu": (
        lambda xp, x: xp.gelu(x),
        X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + 0.044715 * X**3))),
    ),
    "swiglu": (lambda xp, x: xp.swiglu(x[0], x[1]), X[0] / (1 + np.e ** -X[0]) * X[1]),
    "layer_norm": (
        lambda xp, x: xp.layer_norm(x, x[0, 0], x[0, 1], 0.1),
        _standardized(-1) * _SCALE + _SHIFT,
    ),
    "rms_norm": (
        lambda xp, x: xp.rms_norm(x, x[0, 0], 0.1),
        X / np.sqrt((X * X).mean(-1, keepdims=True) + 0.1) * _SCALE,
    ),
    "batch_norm": (lambda xp, x: xp.batch_norm(x[None], x[0, 0], x[0, 1], 0.1)[0], _BATCH_NORM[0]),
    "batch_statistics": (
        lambda xp, x: xp.concat(xp.batch_norm(x[None], x[0, 0], x[0, 1], 0.1)[1:]),
        np.hstack(_BATCH_NORM[1:]),
    ),
    "conv2d": (
        lambda xp, x: xp.conv2d(x[None], x.reshape(-1)[:40].reshape(2, 5, 2, 2), 2, 1),
        np.einsum("nhwiyx,oiyx->nhwo", _windows(2, 0), _KERNEL),
    ),
    "max_pool": (lambda xp, x: xp.max_pool(x[None], 3, 2, 1), _windows(3, -np.inf).max((4, 5))),
    "attention": (
        lambda xp, x: xp.attention(xp.concat([x, x[:1]])[None], x[None, :2], x[None, :2]),
        np.array([[_attended(X[head % 3], X[head // 2]) for head in range(4)]]),
    ),
}


def wrong_operations(xp: Arrays, dtype: str) -> list[str]:
    x, tolerance, wrong = xp.astype(xp.asarray(X), dtype), TOLERANCES[dtype], []
    checks: dict[str, Any] = OPERATIONS | (LAYERS if hasattr(xp, "value_and_grad") else {})
    for name, (operation, expected) in checks.items():
        found = xp.to_host(operation(xp, x)).astype(float)
        if found.shape != np.shape(expected) or not np.allclose(
            found, expected, tolerance, tolerance
        ):
            wrong.append(name)
    return wrong
