"""`Runner`: takes batches through one stage of a model, and keeps that stage's KV cache."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mlxcluster.arrays import Array, indices, take_rows
from mlxcluster.inference import states
from mlxcluster.inference.attention import Attend
from mlxcluster.inference.batch import Batch, Change, Piece
from mlxcluster.inference.decoder import Caching, Decoder
from mlxcluster.inference.kv_cache import SlotPool, StateTable
from mlxcluster.inference.row_attention import RowAttention, tiles_of
from mlxcluster.inference.row_cache import RowCache
from mlxcluster.inference.static_step import StaticStep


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
                inputs = (x if x is None else take_rows(xp, x, rows) for x in (tokens_n, x_nd))
                parts.append(self._run_group([pieces[i] for i in group], *inputs))
            self._keys.compact(2 * self.stages)
            return take_rows(xp, xp.concat(parts) if parts[1:] else parts[0], np.argsort(order))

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
        xp, keys = self.xp, self._keys
        if isinstance(keys, SlotPool):
            attention = keys.attention(pieces) if self.decoder.caching.uses_slots else None
            return self._forward(pieces, tokens_n, x_nd, attention)
        blocks = keys.extend(pieces)
        if len(blocks) == 1 and pieces[0].tokens == 1 and keys.is_static(*blocks):
            step = StaticStep(self.decoder, keys, *blocks.popitem())
            with self._gating_lora([pieces[i] for i in step.sources_b]) as is_gated:
                return step.run(tokens_n, x_nd, may_replay=not is_gated)
        return self._forward(pieces, tokens_n, x_nd, RowAttention(xp, tiles_of(xp, blocks, pieces)))

    def _forward(
        self, pieces: Sequence[Piece], tokens_n: Array, x_nd: Array | None, attention: Attend | None
    ) -> Array:
        decoder, sequences = self.decoder, [piece.sequence for piece in pieces]
        if decoder.caching is Caching.PACKED:
            starts_b = np.array([p.start + i for p in pieces for i in range(p.tokens)])
        else:
            starts_b = np.array([piece.start for piece in pieces])
        tokens_bt, state = tokens_n.reshape(len(starts_b), -1), self._states.take(sequences)
        with self._gating_lora(pieces):
            hidden_nd, state = decoder.run(tokens_bt, starts_b, x_nd, attention, state)
        if state is not None:
            self._states.put(sequences, state)
        self.xp.launch(hidden_nd, self._keys.written(), states.arrays_in(state))
        return hidden_nd

    @contextlib.contextmanager
    def _gating_lora(self, pieces: Sequence[Piece]) -> Iterator[bool]:
        """Meanwhile each token gets its own adapter alone. Gives whether that takes a gate."""
        weights_na = self._lora_weights(pieces)
        self.decoder.gate_lora(weights_na)
        try:
            yield weights_na is not None
        finally:
            self.decoder.gate_lora(None)

    def _lora_weights(self, pieces: Sequence[Piece]) -> Array | None:
        used = {piece.adapter for piece in pieces}
        if not self.adapters or (len(self.adapters) == 1 and used == {*self.adapters}):
            return None
        ids_n = np.repeat([p.adapter for p in pieces], [p.tokens for p in pieces])
        one_hot_na = np.equal.outer(ids_n if len(used) > 1 else ids_n[:1], self.adapters)
        return self.xp.asarray(one_hot_na.astype(np.float32))
