"""Rows of unequal length, in the rectangle that a library's model takes."""

from collections.abc import Sequence

import numpy as np

from mlxcluster.arrays import Array, Backend, indices
from mlxcluster.inference.attention import Span


class Grid:
    """Rows as the library takes them: padded on the right, or each token as a row of its own."""

    def __init__(self, xp: Backend, rows: Sequence[Sequence[int]], *, padded: bool) -> None:
        self._xp, self._lengths = xp, [len(row) for row in rows]
        self._real = self._sources = None
        tokens, shape = np.concatenate(rows), (-1, 1)
        if padded:
            is_real = np.arange(max(self._lengths)) < np.array(self._lengths)[:, None]
            sources, shape = np.cumsum(is_real) - 1, is_real.shape
            tokens, self._lengths = tokens[sources], [shape[1]] * len(rows)
            if not is_real.all():
                self._real, self._sources = (
                    indices(xp, np.flatnonzero(is_real)),
                    indices(xp, sources),
                )
        self.tokens_bt = indices(xp, tokens.reshape(shape))

    def spans(self, prefix: int) -> list[Span]:
        """For keys that are the prefix's, and then these rows'."""
        ends = prefix + np.cumsum(self._lengths)
        return [
            Span(np.r_[:prefix, end - length : end], length)
            for end, length in zip(ends, self._lengths, strict=True)
        ]

    def pad(self, x_nd: Array | None) -> Array | None:
        return x_nd if x_nd is None or self._real is None else self._xp.take(x_nd, self._sources)

    def unpad(self, x_nd: Array) -> Array:
        return x_nd if self._real is None else self._xp.take(x_nd, self._real)
