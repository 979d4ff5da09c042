"""A GPU's KV cache: a padded row for each sequence, so that one attention call serves a batch.

Neither Metal's nor torch's fused attention takes a table of pages, and gathering keys would triple
the memory traffic of each token. So sequences that decode together share a block of arrays, which
is written in place. When that set changes they are copied to a new block, at about the cost of one
more token. A fork points at its source's row until it first runs.

Axes: b row, h head, t position in a row, s key, d feature.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, indices
from mlxcluster.inference.batch import Piece

GROWTH_TOKENS = 256
MOST_PADDING = 1 << 16
# A graph needs a mask, and that rules out CUDA's kernel which spreads a long row over the GPU.
MOST_STATIC_TOKENS = 4096


@dataclass(eq=False)
class Block:
    """Each layer's keys and values, as arrays of (row, head, position, feature)."""

    owners: list[int | None]  # Who may write to each row.
    lengths_b: Host
    capacity: int
    layers: dict[int, list[Array]] = field(default_factory=dict)
    steps: int = 0  # How many it has taken as the whole batch.
    replay: Callable[..., Array] | None = None  # Its graph of such a step.


class _Place(NamedTuple):
    block: Block
    row: int
    length: int


class RowCache:
    def __init__(self, xp: Backend, cache_tokens: int | None, *, static: bool) -> None:
        self._xp, self.static = xp, static
        self._most_padding = min(MOST_PADDING, (cache_tokens or 4 * MOST_PADDING) // 4)
        self._places: dict[int, _Place] = {}
        self._idle_for: dict[Block, int] = {}  # In batches, of those that may hold spare room.

    def fork(self, sequence: int, source: int, tokens: int) -> None:
        if place := self._places.get(source):
            self._places[sequence] = place._replace(length=tokens)

    def forget(self, sequence: int) -> None:
        if self._owns(sequence):
            self._places[sequence].block.owners[self._places[sequence].row] = None
        self._places.pop(sequence, None)

    def arrange(self, pieces: Sequence[Piece]) -> list[int]:
        """Make room for the pieces, and give the order in which they must run."""
        decoding = sorted((p for p in pieces if p.tokens == 1), key=lambda p: (-p.start, p))
        batches = [*self._by_length(decoding), *([p] for p in pieces if p.tokens > 1)]
        moving = [batch for batch in batches if not self._fits(batch, len(batches))]
        sequences = [piece.sequence for batch in moving for piece in batch]
        left = {self._places[sequence].block for sequence in sequences if self._owns(sequence)}
        self._move([([p.sequence for p in b], _capacity(b)) for b in moving], left)
        ranks = {piece.sequence: rank for rank, batch in enumerate(batches) for piece in batch}
        keys = [(ranks[piece.sequence], self._places[piece.sequence].row) for piece in pieces]
        return sorted(range(len(pieces)), key=keys.__getitem__)

    def extend(self, pieces: Sequence[Piece]) -> dict[Block, list[int]]:
        """For pieces that are arranged: their rows of each block, which now count as written."""
        rows = defaultdict[Block, list[int]](list)
        for piece in pieces:
            block, row, _ = self._places[piece.sequence]
            block.lengths_b[row] = length = piece.start + piece.tokens
            self._places[piece.sequence] = _Place(block, row, length)
            self._idle_for[block] = 0
            rows[block].append(row)
        return rows

    def is_static(self, block: Block) -> bool:
        """Whether its shapes are kept for a graph. Rows that have ended stay while half run."""
        return self.static and block.capacity <= MOST_STATIC_TOKENS

    def written(self) -> list[dict[int, list[Array]]]:
        """The arrays that this batch has written to."""
        return [block.layers for block, batches in self._idle_for.items() if not batches]

    def compact(self, batches: int) -> None:
        """After each batch: free the spare room of blocks that have missed so many."""
        self._idle_for = {block: count + 1 for block, count in self._idle_for.items()}
        idle = {block for block, count in self._idle_for.items() if count > batches}
        tight = {block for block in idle if block.lengths_b.tolist() == [block.capacity]}
        for block in tight:
            del self._idle_for[block]
        self._move([], idle - tight)

    def _owns(self, sequence: int) -> bool:
        place = self._places.get(sequence)
        return place is not None and place.block.owners[place.row] == sequence

    def _by_length(self, longest_first: Iterable[Piece]) -> list[list[Piece]]:
        """One batch, unless some are so much longer that the others' padding would be too much."""
        batches, padding = list[list[Piece]](), 0
        for piece in longest_first:
            own = batches[-1][0].start - piece.start if batches else np.inf
            if padding + own > self._most_padding:
                batches.append([piece])
            else:
                batches[-1].append(piece)
                padding += int(own)
        return batches

    def _fits(self, batch: Sequence[Piece], batches: int) -> bool:
        if not all(self._owns(piece.sequence) for piece in batch):
            return False
        block, *others = {self._places[piece.sequence].block for piece in batch}
        rows = len(block.owners)
        may_idle = batches == 1 and batch[0].tokens == 1 and self.is_static(block)
        is_full = len(batch) == rows or (may_idle and 2 * len(batch) >= rows)
        return is_full and not others and batch[0].start + batch[0].tokens < block.capacity

    def _move(self, targets: list[tuple[list[int], int]], left: set[Block]) -> None:
        """Give each list of sequences a new block of that capacity, and free the blocks `left`.

        Whoever else points into those gets a block of just its size.
        """
        if not (targets or left):
            return
        moving = {sequence for sequences, _ in targets for sequence in sequences}
        others = [s for s, place in self._places.items() if place.block in left and s not in moving]
        targets = targets + [([sequence], self._places[sequence].length) for sequence in others]
        copies = dict(self._new_block(*target) for target in targets)
        sources = {part.source for parts in copies.values() for part in parts}
        for block in left:
            block.replay = None  # It holds on to the arrays.
            self._idle_for.pop(block, None)
        for layer in sorted({layer for block in sources for layer in block.layers}):
            for block, parts in copies.items():
                if parts:
                    block.layers[layer] = [self._joined(block, parts, layer, i) for i in (0, 1)]
            for block in left:  # So no more than one layer exists twice.
                block.layers.pop(layer, None)
        self._xp.launch([block.layers for block in copies])

    def _new_block(self, sequences: list[int], capacity: int) -> tuple[Block, list["_Part"]]:
        """With the parts that it starts from. Rows from one source are neighbours."""
        by_source = defaultdict[Block | None, list[int]](list)
        for sequence in sequences:
            place = self._places.get(sequence)
            by_source[place.block if place else None].append(sequence)
        block, parts = Block([], np.zeros(len(sequences), np.int32), capacity), []
        for source, members in by_source.items():
            rows = slice(len(block.owners), len(block.owners) + len(members))
            block.owners += members
            if source:
                _, source_rows, lengths = zip(*(self._places[s] for s in members), strict=True)
                block.lengths_b[rows] = lengths
                parts.append(_Part(source, indices(self._xp, source_rows), rows, max(lengths)))
            for row, sequence in enumerate(members, rows.start):
                self._places[sequence] = _Place(block, row, int(block.lengths_b[row]))
        return block, parts

    def _joined(self, block: Block, parts: Sequence["_Part"], layer: int, which: int) -> Array:
        xp, joined_bhsd = self._xp, None
        for source, source_rows, rows, length in parts:
            part_bhsd = xp.take(source.layers[layer][which][:, :, :length], source_rows)
            shape = room_for(block, part_bhsd)
            if tuple(part_bhsd.shape) == shape:
                return part_bhsd
            if joined_bhsd is None:
                joined_bhsd = xp.zeros(shape, xp.dtype(part_bhsd))
            joined_bhsd[rows, :, :length] = part_bhsd
        return joined_bhsd


class _Part(NamedTuple):
    source: Block
    source_rows: Array
    rows: slice
    length: int


def most_held(tokens: int, rows: int) -> int:
    """How many positions a cache of so many tokens may take, of which so many rows decode."""
    return tokens + tokens // 16 + min(MOST_PADDING, tokens // 4) + rows * GROWTH_TOKENS * 5 // 4


def room_for(block: Block, x_bhtd: Array) -> tuple[int, ...]:
    """The shape of the block's array for such keys or values."""
    return len(block.owners), x_bhtd.shape[1], block.capacity, x_bhtd.shape[3]


def _capacity(batch: Sequence[Piece]) -> int:
    """A prompt's first chunk gets no spare room, since most prompts have no second."""
    start, tokens = batch[0].start, batch[0].tokens
    return start + start // 4 + tokens if tokens > 1 else decoding_capacity(start)


def decoding_capacity(tokens: int) -> int:
    """Of a new block whose longest row has so many."""
    return GROWTH_TOKENS * math.ceil((tokens + tokens // 16) / GROWTH_TOKENS + 0.25)
