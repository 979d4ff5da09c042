"""`Runner`: takes batches through one stage of a model, and keeps that stage's KV cache."""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, indices
from mlxcluster.inference import states
from mlxcluster.inference.attention import Attention, Span
from mlxcluster.inference.kv_cache import SlotPool, StateTable
from mlxcluster.inference.states import State


class Caching(enum.Enum):
    """How a stage remembers earlier tokens, from the fastest way to the one that always works."""

    PACKED = "our attention"  # Any tokens side by side, each as a row of its own.
    HYBRID = "our attention, and the library's recurrent states"  # A row for each sequence.
    LIBRARY = "the library's cache"  # Only sequences of one length share a batch.
    # For a cache that continues a sequence only by one token. Training does without it.
    STEPWISE = "the library's cache, a token at a time"
    NONE = "no cache"  # Each call reads its sequences again from the start.

    @property
    def uses_slots(self) -> bool:
        return self in (Caching.PACKED, Caching.HYBRID)

    @property
    def rereads_to_train(self) -> bool:
        return self in (Caching.STEPWISE, Caching.NONE)


class Decoder(Protocol):
    """Some consecutive layers of a model: a `Stage`, or the CPU decoder in place of one."""

    xp: Backend
    caching: Caching
    # Where arrays are lazy and Python would keep the device waiting: starts to compute some.
    launch: Callable[..., None] | None

    def run(
        self,
        tokens_bt: Array,
        starts_b: Host,
        x_nd: Array | None,
        attention: Attention | None,
        state: State,
    ) -> tuple[Array, State]:
        """The output for each token, and the state after them. `x_nd` is the last stage's."""

    def logits(self, hidden_nd: Array) -> Array: ...

    def gate_lora(self, weights_n1: Array | None) -> None:
        """Scale the adapter's part by a weight for each token, or by one for all."""


class Piece(NamedTuple):
    """A sequence's share of a batch."""

    sequence: int
    start: int
    tokens: int
    predicts: bool  # Whether the logits after its last token are wanted.
    adapted: bool = True  # Whether the adapter applies, if there is one.


class Change(NamedTuple):
    """A sequence starts with another's first tokens or, with no source, is forgotten."""

    sequence: int
    source: int | None = None
    tokens: int = 0


class Batch(NamedTuple):
    tokens: Any  # The pieces', end to end: a list, or an array on the device.
    pieces: Sequence[Piece]
    changes: Sequence[Change] = ()


class Runner:
    def __init__(self, decoder: Decoder, cache_tokens: int | None = None) -> None:
        self.decoder, self.xp = decoder, decoder.xp
        # A recurrent state cannot go back, so it is forked only at its sequence's end.
        self.forks_anywhere = decoder.caching is Caching.PACKED
        self._pool, self._states = SlotPool(self.xp, cache_tokens), StateTable(self.xp)

    def run(self, batch: Batch, x_nd: Array | None = None) -> Array:
        """The stage's output for each token."""
        xp, pieces = self.xp, batch.pieces
        with xp.inference():
            self._apply(batch.changes)
            tokens_n, groups = indices(xp, batch.tokens), self._groups(pieces)
            if len(groups) == 1:
                return self._run_group(pieces, tokens_n, x_nd)
            rows = np.split(np.arange(len(batch.tokens)), np.cumsum([p.tokens for p in pieces]))
            order, parts = list[int](), []
            for group in groups:
                mine = np.concatenate([rows[i] for i in group])
                order.extend(mine)
                pick = functools.partial(xp.take, indices=indices(xp, mine))
                x = None if x_nd is None else pick(x_nd)
                parts.append(self._run_group([pieces[i] for i in group], pick(tokens_n), x))
            return xp.take(xp.concat(parts), indices(xp, np.argsort(order)))

    def predicting(self, hidden_nd: Array, pieces: Sequence[Piece]) -> Array:
        """The rows from which a next token is wanted."""
        ends = np.cumsum([piece.tokens for piece in pieces])
        rows = [end - 1 for end, piece in zip(ends, pieces, strict=True) if piece.predicts]
        if len(rows) == hidden_nd.shape[0] or not rows:
            return hidden_nd[: len(rows)]
        return self.xp.take(hidden_nd, indices(self.xp, rows))

    def logits(self, hidden_nd: Array) -> Array:
        with self.xp.inference():
            return self.decoder.logits(hidden_nd)

    def _apply(self, changes: Sequence[Change]) -> None:
        for sequence, source, tokens in changes:
            if source is None:
                self._pool.forget(sequence)
                self._states.forget(sequence)
            else:
                self._pool.fork(sequence, source, tokens)
                self._states.fork(sequence, source)

    def _groups(self, pieces: Sequence[Piece]) -> list[list[int]]:
        """The pieces that can go through the library in one call."""
        caching, groups = self.decoder.caching, defaultdict(list)
        if caching is Caching.PACKED:
            return [list(range(len(pieces)))]
        for i, (sequence, start, tokens, _, adapted) in enumerate(pieces):
            layout = self._states.layout(sequence)
            position = None if caching.uses_slots else start  # A library's cache has one for all.
            groups[tokens, layout, adapted, position].append(i)
        return list(groups.values())

    def _run_group(self, pieces: Sequence[Piece], tokens_n: Array, x_nd: Array | None) -> Array:
        decoder, sequences = self.decoder, [piece.sequence for piece in pieces]
        if decoder.caching is Caching.PACKED:
            starts = np.concatenate([np.arange(p.start, p.start + p.tokens) for p in pieces])
        else:
            starts = np.array([piece.start for piece in pieces])
        attention = self._attention(pieces) if decoder.caching.uses_slots else None
        tokens_bt = tokens_n.reshape(len(starts), -1)
        decoder.gate_lora(self._lora_weights(pieces))
        hidden_nd, state = decoder.run(
            tokens_bt, starts, x_nd, attention, self._states.take(sequences)
        )
        decoder.gate_lora(None)
        if state is not None:
            self._states.put(sequences, state)
        written = list(self._pool.layers.values()), states.arrays_in(state)
        (decoder.launch or self.xp.eval)(hidden_nd, written)
        return hidden_nd

    def _attention(self, pieces: Sequence[Piece]) -> Attention:
        spans = [Span(self._pool.extend(p.sequence, p.tokens), p.tokens) for p in pieces]
        new = indices(self.xp, np.concatenate([slots[-count:] for slots, count in spans]))
        store = functools.partial(self._pool.write, new)
        return Attention(self.xp, spans, store)

    def _lora_weights(self, pieces: Sequence[Piece]) -> Array | None:
        if all(piece.adapted for piece in pieces):
            return None
        if not any(piece.adapted for piece in pieces):
            return self.xp.zeros((1, 1))
        weights = np.repeat([float(p.adapted) for p in pieces], [p.tokens for p in pieces])
        return self.xp.asarray(weights[:, None])
