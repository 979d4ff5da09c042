"""`Runner`: takes batches through one stage of a model, and keeps that stage's KV cache."""

import enum
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, indices
from mlxcluster.inference import states
from mlxcluster.inference.attention import Attend
from mlxcluster.inference.batch import Batch, Change, Piece
from mlxcluster.inference.kv_cache import SlotPool, StateTable
from mlxcluster.inference.row_attention import Decoding, RowAttention, tiles_of
from mlxcluster.inference.row_cache import Block, RowCache
from mlxcluster.inference.states import State

# Recording a graph costs about three steps, which a batch that keeps changing would not repay.
STEPS_BEFORE_A_GRAPH = 4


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

    def run(
        self,
        tokens_bt: Array,
        starts_b: Host | Array,
        x_nd: Array | None,
        attention: Attend | None,
        state: State,
    ) -> tuple[Array, State]:
        """The output for each token, and the state after them. `x_nd` is the last stage's."""

    def logits(self, hidden_nd: Array) -> Array: ...

    def gate_lora(self, weights_na: Array | None) -> None:
        """Scale each adapter's part by a weight for each token, or by one for all."""


class Runner:
    def __init__(self, decoder: Decoder, cache_tokens: int | None = None) -> None:
        self.decoder, self.xp = decoder, decoder.xp
        # A recurrent state cannot go back, so it is forked only at its sequence's end.
        self.forks_anywhere = decoder.caching is Caching.PACKED
        self.stages = 1  # So many batches take turns.
        self.adapters = [1]  # The ids of those that the decoder's LoRA joins, in their order.
        self._states = StateTable(self.xp)
        self._keys: SlotPool | RowCache = SlotPool(self.xp, cache_tokens)
        if decoder.caching.uses_slots and not self.xp.as_cpu:
            static = self.forks_anywhere and self.xp.capture is not None
            self._keys = RowCache(self.xp, cache_tokens, static=static)

    def run(self, batch: Batch, x_nd: Array | None = None) -> Array:
        """The stage's output for each token."""
        xp, pieces = self.xp, batch.pieces
        with xp.inference():
            self._apply(batch.changes)
            ends = np.cumsum([piece.tokens for piece in pieces]).tolist()
            tokens_n, order, parts = indices(xp, batch.tokens), list[int](), []
            for members in self._groups(pieces):
                group = [members[i] for i in self._keys.arrange([pieces[i] for i in members])]
                rows = [row for i in group for row in range(ends[i] - pieces[i].tokens, ends[i])]
                order += rows
                inputs = (x if x is None else _rows(xp, x, rows) for x in (tokens_n, x_nd))
                parts.append(self._run_group([pieces[i] for i in group], *inputs))
            self._keys.compact(2 * self.stages)
            return _rows(xp, xp.concat(parts) if parts[1:] else parts[0], np.argsort(order))

    def predicting(self, hidden_nd: Array, pieces: Sequence[Piece]) -> Array:
        """The rows whose logits are wanted."""
        ends = np.cumsum([piece.tokens for piece in pieces])
        spans = (range(end - piece.outputs, end) for end, piece in zip(ends, pieces, strict=True))
        rows = [row for span in spans for row in span]
        if len(rows) == hidden_nd.shape[0] or not rows:
            return hidden_nd[: len(rows)]
        return self.xp.take(hidden_nd, indices(self.xp, rows))

    def logits(self, hidden_nd: Array) -> Array:
        with self.xp.inference():
            return self.decoder.logits(hidden_nd)

    def _apply(self, changes: Sequence[Change]) -> None:
        for sequence, source, tokens in changes:
            if source is None:
                self._keys.forget(sequence)
                self._states.forget(sequence)
            else:
                self._keys.fork(sequence, source, tokens)
                self._states.fork(sequence, source)

    def _groups(self, pieces: Sequence[Piece]) -> list[list[int]]:
        """The pieces that can go through the library in one call."""
        caching, groups = self.decoder.caching, defaultdict(list)
        if caching is Caching.PACKED:
            return [list(range(len(pieces)))]
        for i, (sequence, start, tokens, _, adapter, _) in enumerate(pieces):
            layout = self._states.layout(sequence)
            position = None if caching.uses_slots else start  # A library's cache has one for all.
            groups[tokens, layout, adapter, position].append(i)
        return list(groups.values())

    def _run_group(self, pieces: Sequence[Piece], tokens_n: Array, x_nd: Array | None) -> Array:
        decoder, sequences = self.decoder, [piece.sequence for piece in pieces]
        if decoder.caching is Caching.PACKED:
            starts = np.array([p.start + i for p in pieces for i in range(p.tokens)])
        else:
            starts = np.array([piece.start for piece in pieces])
        attention: Attend | None = None
        if isinstance(self._keys, RowCache):
            blocks = self._keys.extend(pieces)
            if len(blocks) == 1 and pieces[0].tokens == 1 and self._keys.is_static(*blocks):
                return self._run_block(*blocks.popitem(), pieces, tokens_n, x_nd)
            attention = RowAttention(self.xp, tiles_of(self.xp, blocks, pieces))
        elif decoder.caching.uses_slots:
            attention = self._keys.attention(pieces)
        tokens_bt = tokens_n.reshape(len(starts), -1)
        decoder.gate_lora(self._lora_weights(pieces))
        hidden_nd, state = decoder.run(
            tokens_bt, starts, x_nd, attention, self._states.take(sequences)
        )
        decoder.gate_lora(None)
        if state is not None:
            self._states.put(sequences, state)
        self.xp.launch(hidden_nd, self._keys.written(), states.arrays_in(state))
        return hidden_nd

    def _run_block(
        self, block: Block, rows: list[int], pieces: Sequence[Piece], *inputs: Array | None
    ) -> Array:
        """A token for every row of the block, so that no shape changes and a graph can replay it.

        An idle row takes another's token, and writes it past its own end.
        """
        xp, decoder = self.xp, self.decoder
        sources_b, positions_b = np.zeros(len(block.owners), int), block.lengths_b.copy()
        sources_b[rows], positions_b[rows] = range(len(rows)), positions_b[rows] - 1
        given = [indices(xp, positions_b)]
        given += [_rows(xp, x, sources_b) for x in inputs if x is not None]

        def step(positions_b: Array, tokens_b: Array, x_bd: Array | None = None) -> Array:
            attention = RowAttention(xp, [Decoding(xp, block, positions_b)])
            return decoder.run(tokens_b[:, None], positions_b, x_bd, attention, None)[0]

        decoder.gate_lora(weights := self._lora_weights([pieces[i] for i in sources_b]))
        block.steps += weights is None
        if block.steps == STEPS_BEFORE_A_GRAPH and weights is None:
            assert xp.capture and isinstance(self._keys, RowCache)
            block.replay = xp.capture(step, given)
            self._keys.static = block.replay is not None
        hidden_bd = (block.replay if block.replay and weights is None else step)(*given)
        decoder.gate_lora(None)
        return _rows(xp, hidden_bd, rows)

    def _lora_weights(self, pieces: Sequence[Piece]) -> Array | None:
        used = {piece.adapter for piece in pieces}
        if not self.adapters or (len(self.adapters) == 1 and used == {*self.adapters}):
            return None
        ids_n = np.repeat([p.adapter for p in pieces], [p.tokens for p in pieces])
        one_hot_na = np.equal.outer(ids_n if len(used) > 1 else ids_n[:1], self.adapters)
        return self.xp.asarray(one_hot_na.astype(np.float32))


def _rows(xp: Backend, x: Array, rows: Sequence[int] | Host) -> Array:
    is_all = np.array_equal(rows, np.arange(x.shape[0]))
    return x if is_all else xp.take(x, indices(xp, rows))
