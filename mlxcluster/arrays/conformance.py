"""What each operation of the array protocol must give, in float64 arithmetic.

The tests hold every backend to this, and `mlxcluster doctor --self-test` a user's real device.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mlxcluster.arrays.protocol import Array, Arrays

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


def wrong_operations(xp: Arrays, dtype: str) -> list[str]:
    x, tolerance, wrong = xp.astype(xp.asarray(X), dtype), TOLERANCES[dtype], []
    for name, (operation, expected) in OPERATIONS.items():
        found = xp.to_host(operation(xp, x)).astype(float)
        if found.shape != np.shape(expected) or not np.allclose(
            found, expected, tolerance, tolerance
        ):
            wrong.append(name)
    return wrong
