"""Attention for tokens of many sequences at once, whose keys and values lie in numbered slots.

A sequence is the list of its slots, so sequences that share a prefix share its keys, and in
training its gradient adds up by itself. Queries are grouped into tiles. Each tile gathers the keys
that its queries see, once, and is one call of the framework's fused attention.

Axes: b row, t position in a row, n flat token, s slot, h head, d feature.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from mlxcluster.arrays import Array, Arrays, Backend, Host, indices
from mlxcluster.arrays.protocol import CAUSAL

HIDDEN = -1e30
MOST_QUERIES = 512
# A tile's cost, in attention scores: a key is as dear to gather as to score for so many queries,
# and each call has a fixed cost.
_GATHER, _CALL_ON_CPU, _CALL_ON_GPU = 16, 1 << 13, 1 << 18

# Takes a layer's number and its new keys and values, and gives those of all slots.
Store: TypeAlias = Callable[[int, Array, Array], tuple[Array, Array]]


class Span(NamedTuple):
    """Consecutive positions of one sequence, of which the last few are queries."""

    slots: Host
    queries: int


class Tile(NamedTuple):
    queries: slice
    keys: slice | Array
    mask: Any


class Attend(Protocol):
    """What the library's attention layers call during one forward pass."""

    def __call__(
        self,
        q_bhtd: Array,
        k_bhtd: Array,
        v_bhtd: Array,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        """Gives (b, t, h, d)."""


class LayerNumbers:
    """Counts the layers of one pass that have keys of their own."""

    def __init__(self) -> None:
        self._count = 0
        self._last: dict[int | None, tuple[Array, Array, int]] = {}  # By sliding window.

    def of(
        self, q_bhtd: Array, k_bhtd: Array, v_bhtd: Array, window: int | None
    ) -> tuple[int, bool]:
        """The number of the layer that these keys are from, and whether they are new.

        Gemma 4's last layers attend to the keys of an earlier one.
        """
        if k_bhtd.shape[2] != q_bhtd.shape[2]:
            raise NotImplementedError("this layer keeps its own keys")
        if is_new := window not in self._last or self._last[window][0] is not k_bhtd:
            self._last[window] = k_bhtd, v_bhtd, self._count
            self._count += 1
        elif self._last[window][1] is not v_bhtd:
            raise NotImplementedError("one layer's keys have several sets of values")
        return self._last[window][2], is_new


class Attention:
    """An `Attend` over slots."""

    def __init__(self, xp: Backend, spans: Sequence[Span], store: Store) -> None:
        self.spans, self.store = spans, store
        self._xp = xp
        self.tiles: dict[int | None, list[Tile]] = {}  # By sliding window.
        self._numbers = LayerNumbers()
        self._stored: dict[int | None, tuple[Array, Array]] = {}

    def __call__(
        self,
        q_bhtd: Array,
        k_bhtd: Array,
        v_bhtd: Array,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        xp, (b, h, t, _) = self._xp, q_bhtd.shape
        layer, is_new = self._numbers.of(q_bhtd, k_bhtd, v_bhtd, window)
        if is_new:
            self._stored[window] = self.store(layer, self._flat(k_bhtd), self._flat(v_bhtd))
        if window not in self.tiles:
            self.tiles[window] = [*_tiles(xp, self.spans, window, xp.dtype(q_bhtd))]
        q_nhd, (k_shd, v_shd) = self._flat(q_bhtd), self._stored[window]
        parts = []
        for queries, keys, mask in self.tiles[window]:
            q, k, v = self._pick(q_nhd, queries), self._pick(k_shd, keys), self._pick(v_shd, keys)
            parts.append(xp.attention(q, k, v, mask, scale, sinks)[0])
        mixed_hnd = xp.concat(parts, 1) if len(parts) > 1 else parts[0]
        return xp.transpose(mixed_hnd, (1, 0, 2)).reshape(b, t, h, -1)

    def _flat(self, x_bhtd: Array) -> Array:
        b, h, t, d = x_bhtd.shape
        return (x_bhtd if t == 1 else self._xp.transpose(x_bhtd, (0, 2, 1, 3))).reshape(b * t, h, d)

    def _pick(self, x_shd: Array, which: slice | Array) -> Array:
        if not isinstance(which, slice):
            x_shd = self._xp.take(x_shd, which)
        elif which != slice(0, x_shd.shape[0]):
            x_shd = x_shd[which]
        return self._xp.transpose(x_shd, (1, 0, 2))[None]


def _tiles(xp: Arrays, spans: Sequence[Span], window: int | None, dtype: str) -> Iterator[Tile]:
    first = 0
    for members in _group([*_visible(spans, window)], xp.as_cpu):
        slots, count = members[0]
        mask: Any = CAUSAL
        if len(members) > 1 or (window and len(slots) > window):
            slots, hidden = _mask(members, window)
            mask, count = xp.astype(xp.asarray(hidden), dtype), len(hidden)
        is_run = (np.diff(slots) == 1).all()
        keys = slice(int(slots[0]), int(slots[-1]) + 1) if is_run else indices(xp, slots)
        yield Tile(slice(first, first + count), keys, mask)
        first += count


def _visible(spans: Sequence[Span], window: int | None) -> Iterator[Span]:
    """Without the keys that no query sees, and in parts where a mask would be too large."""
    for slots, queries in spans:
        if queries == len(slots) and not (window and queries > window):
            yield Span(slots, queries)
            continue
        for start in range(len(slots) - queries, len(slots), MOST_QUERIES):
            end = min(start + MOST_QUERIES, len(slots))
            yield Span(slots[max(0, start + 1 - window) if window else 0 : end], end - start)


def _group(spans: Sequence[Span], on_cpu: bool) -> Iterator[list[Span]]:
    """A span joins the tile before it if one tile costs less than two, as with a shared prefix."""

    def cost(queries: int, keys: int) -> int:
        return (queries + _GATHER) * keys + (_CALL_ON_CPU if on_cpu else _CALL_ON_GPU)

    seen = np.zeros(max(span.slots.max() for span in spans) + 1, bool)
    members, queries, keys = list[Span](), 0, 0
    for span in spans:
        joined = queries + span.queries, keys + int(np.count_nonzero(~seen[span.slots]))
        apart = cost(queries, keys) + cost(span.queries, len(span.slots))
        if members and (joined[0] > MOST_QUERIES or cost(*joined) > apart):
            yield members
            members, joined = [], (span.queries, len(span.slots))
            seen[:] = False
        members.append(span)
        queries, keys = joined
        seen[span.slots] = True
    yield members


def _mask(members: Sequence[Span], window: int | None) -> tuple[Host, Host]:
    """The slots that any of the members sees, and the mask of (query, slot)."""
    is_seen = np.bincount(np.concatenate([span.slots for span in members])) > 0
    columns, slots = np.cumsum(is_seen) - 1, np.flatnonzero(is_seen)
    parts = []
    for own, queries in members:
        age = np.arange(len(own) - queries, len(own))[:, None] - np.arange(len(own))
        part = np.full((queries, len(slots)), HIDDEN, np.float32)
        part[:, columns[own]] = np.where((age >= 0) & (age < (window or len(own))), 0, HIDDEN)
        parts.append(part)
    return slots, np.concatenate(parts)
