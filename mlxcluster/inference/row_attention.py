"""Attention over a `RowCache`: for each block, two writes and one fused call a layer.

Axes: b row, h head, t position in a row, s key, d feature.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, indices
from mlxcluster.arrays.protocol import CAUSAL
from mlxcluster.inference.attention import HIDDEN, LayerNumbers
from mlxcluster.inference.batch import Piece
from mlxcluster.inference.row_cache import Block, room_for


class Decoding:
    """One token for each row of a block, at these positions.

    If those are on the device, no shape depends on them: all the block's keys are read.
    """

    def __init__(self, xp: Backend, block: Block, positions_b: Host | Array) -> None:
        self.block, self.tokens = block, len(block.owners)
        self._xp, self._positions_b = xp, indices(xp, positions_b)
        self._least, self._most = 0, block.capacity - 1
        if isinstance(positions_b, np.ndarray):
            self._least, self._most = int(positions_b.min()), int(positions_b.max())
        self._cells: dict[int, tuple[Any, ...]] = {}  # By the number of heads.

    def write(self, held_bhsd: Array, new_bh1d: Array) -> None:
        if (heads := new_bh1d.shape[1]) not in self._cells:
            self._cells[heads] = self._cells_of(heads)
        held_bhsd[self._cells[heads]] = new_bh1d

    def visible(self, window: int | None, dtype: str) -> tuple[slice, Any]:
        """The keys that some row sees, and the mask over those."""
        xp, first = self._xp, max(0, self._least + 1 - window) if window else 0
        keys = slice(first, self._most + 1)
        if self._least == self._most:
            return keys, CAUSAL
        columns_s = xp.arange(keys.stop)[keys]
        positions_b111 = self._positions_b.reshape(-1, 1, 1, 1)
        is_seen = columns_s <= positions_b111
        if window:
            is_seen = is_seen & (columns_s > positions_b111 - window)
        return keys, xp.where(is_seen, xp.zeros([1], dtype), HIDDEN)

    def _cells_of(self, heads: int) -> tuple[Any, ...]:
        if self._least == self._most:
            return np.s_[:, :, self._most : self._most + 1]
        rows_b11, heads_h1 = self._xp.arange(self.tokens)[:, None, None], self._xp.arange(heads)
        return rows_b11, heads_h1[:, None], self._positions_b[:, None, None]


class Prefilling:
    """Several tokens for a block's only row."""

    def __init__(self, xp: Backend, block: Block, start: int, tokens: int) -> None:
        self.block, self.tokens = block, tokens
        self._xp, self._start, self._end = xp, start, start + tokens

    def write(self, held_1hsd: Array, new_1htd: Array) -> None:
        held_1hsd[:, :, self._start : self._end] = new_1htd

    def visible(self, window: int | None, dtype: str) -> tuple[slice, Any]:
        if not window or self._end <= window:
            return slice(self._end), CAUSAL
        xp, keys = self._xp, slice(max(0, self._start + 1 - window), self._end)
        positions = xp.arange(self._end)
        age_ts = positions[self._start :, None] - positions[keys]
        return keys, xp.where((age_ts >= 0) & (age_ts < window), xp.zeros([1], dtype), HIDDEN)


Tile = Decoding | Prefilling


def tiles_of(xp: Backend, blocks: dict[Block, list[int]], pieces: Sequence[Piece]) -> list[Tile]:
    """`blocks` are what `RowCache.extend` gave for these pieces."""
    tiles, first = list[Tile](), 0
    for block, rows in blocks.items():
        if (piece := pieces[first]).tokens > 1:
            tiles.append(Prefilling(xp, block, piece.start, piece.tokens))
        else:
            tiles.append(Decoding(xp, block, block.lengths_b - 1))
        first += len(rows)
    return tiles


class RowAttention:
    """An `Attend` over these tiles, in the order of the tokens."""

    def __init__(self, xp: Backend, tiles: Sequence[Tile]) -> None:
        self._xp, self._tiles, self._numbers = xp, tiles, LayerNumbers()
        self._visible: dict[tuple[Tile, int | None], tuple[slice, Any]] = {}

    def __call__(
        self,
        q_bhtd: Array,
        k_bhtd: Array,
        v_bhtd: Array,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        xp, t, parts, first = self._xp, q_bhtd.shape[2], [], 0
        layer, is_new = self._numbers.of(q_bhtd, k_bhtd, v_bhtd, window)
        for tile in self._tiles:
            own = [q_bhtd, k_bhtd, v_bhtd]
            if len(self._tiles) > 1:
                own = [x[first : first + tile.tokens // t] for x in own]
                first += tile.tokens // t
            # Packed tokens come as a row each.
            is_turned = t == 1 and isinstance(tile, Prefilling)
            q, k, v = [xp.transpose(x, (2, 1, 0, 3)) for x in own] if is_turned else own
            if is_new:
                self._write(tile, layer, k, v)
            if (tile, window) not in self._visible:
                self._visible[tile, window] = tile.visible(window, xp.dtype(q))
            keys, mask = self._visible[tile, window]
            k, v = tile.block.layers[layer]
            mixed = xp.attention(q, k[:, :, keys], v[:, :, keys], mask, scale, sinks)
            parts.append(xp.transpose(mixed, (2, 0, 1, 3) if is_turned else (0, 2, 1, 3)))
        return xp.concat(parts) if len(parts) > 1 else parts[0]

    def _write(self, tile: Tile, layer: int, k: Array, v: Array) -> None:
        xp, layers = self._xp, tile.block.layers
        if layer not in layers:
            layers[layer] = [xp.zeros(room_for(tile.block, x), xp.dtype(x)) for x in (k, v)]
        tile.write(layers[layer][0], k)
        tile.write(layers[layer][1], v)
