"""A CPU's KV cache, and the libraries' own states. They are written in place, with no gradient."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlxcluster.arrays import Array, Arrays, Backend, Host, indices
from mlxcluster.inference import states
from mlxcluster.inference.attention import Attention, Span
from mlxcluster.inference.batch import Piece
from mlxcluster.inference.states import State

_NO_SLOTS = np.zeros(0, np.int32)


class SlotPool:
    """Each layer's keys and values, as arrays of (slot, head, feature) with a slot for each token.

    Slots are counted by reference, so a fork copies nothing. As in PagedAttention (Kwon et al.,
    2023), with pages of one token.
    """

    def __init__(self, xp: Backend, most_slots: int | None = None) -> None:
        self._xp, self._most = xp, most_slots or np.inf
        self._users = np.zeros(0, np.int32)
        self._slots: dict[int, Host] = {}
        self.layers: dict[int, list[Array]] = {}

    def fork(self, sequence: int, source: int, tokens: int) -> None:
        self._slots[sequence] = self._slots.get(source, _NO_SLOTS)[:tokens]
        self._users[self._slots[sequence]] += 1

    def forget(self, sequence: int) -> None:
        self._users[self._slots.pop(sequence, _NO_SLOTS)] -= 1

    def arrange(self, pieces: Sequence[Piece]) -> list[int]:
        """Any order will do."""
        return list(range(len(pieces)))

    def attention(self, pieces: Sequence[Piece]) -> Attention:
        spans = [Span(self.extend(piece.sequence, piece.tokens), piece.tokens) for piece in pieces]
        new = indices(self._xp, np.concatenate([slots[-count:] for slots, count in spans]))
        return Attention(self._xp, spans, functools.partial(self.write, new))

    def written(self) -> dict[int, list[Array]]:
        return self.layers

    def compact(self, batches: int) -> None:
        """No slot is kept for a sequence before it needs it."""

    def extend(self, sequence: int, tokens: int) -> Host:
        """All the sequence's slots, with so many new ones."""
        if (lacking := tokens - np.count_nonzero(self._users == 0)) > 0:
            spare = min(len(self._users) // 2, self._most - len(self._users))
            self._users = np.pad(self._users, (0, int(max(lacking, spare))))
        new = np.flatnonzero(self._users == 0)[:tokens].astype(np.int32)
        self._users[new] = 1
        self._slots[sequence] = np.concatenate([self._slots.get(sequence, _NO_SLOTS), new])
        return self._slots[sequence]

    def write(self, slots_n: Array, layer: int, *new_nhd: Array) -> tuple[Array, Array]:
        if layer not in self.layers:
            self.layers[layer] = [new[:0] for new in new_nhd]
        held = self.layers[layer]
        for i, new in enumerate(new_nhd):
            if lacking := len(self._users) - held[i].shape[0]:
                room = self._xp.zeros((lacking, *new.shape[1:]), self._xp.dtype(new))
                held[i] = self._xp.concat([held[i], room])
            held[i][slots_n] = new
        return held[0], held[1]


@dataclass
class _Rows:
    sequences: list[int]
    state: State
    layout: str


class StateTable:
    """The library's states. Sequences stay joined for as long as they advance together."""

    def __init__(self, xp: Arrays) -> None:
        self._xp = xp
        self._rows: dict[int, _Rows] = {}

    def layout(self, sequence: int) -> str:
        return self._rows[sequence].layout if sequence in self._rows else ""

    def fork(self, sequence: int, source: int) -> None:
        if rows := self._rows.get(source):
            self._rows[sequence] = _Rows([sequence], self._copy(rows, source), rows.layout)

    def forget(self, sequence: int) -> None:
        self._rows.pop(sequence, None)

    def take(self, sequences: Sequence[int]) -> State:
        """One state for these sequences, whose layouts are equal, until `put` replaces it."""
        if sequences[0] not in self._rows:
            return None
        if self._rows[sequences[0]].sequences == sequences:
            return self._rows[sequences[0]].state
        for rows in [self._rows[sequence] for sequence in sequences]:
            self._separate(rows)
        return states.merge(self._xp, [self._rows[sequence].state for sequence in sequences])

    def put(self, sequences: list[int], state: State) -> None:
        self._rows |= dict.fromkeys(sequences, _Rows(sequences, state, states.layout(state)))

    def _separate(self, rows: _Rows) -> None:
        """Or one that has ended would keep all the others' rows in memory."""
        for sequence in rows.sequences:
            if self._rows.get(sequence) is rows and len(rows.sequences) > 1:
                self._rows[sequence] = _Rows([sequence], self._copy(rows, sequence), rows.layout)

    def _copy(self, rows: _Rows, sequence: int) -> State:
        state = states.select(self._xp, rows.state, [rows.sequences.index(sequence)])
        self._xp.eval(states.arrays_in(state))
        return state
