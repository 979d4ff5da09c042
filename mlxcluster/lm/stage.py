"""`Stage`: the blocks of a model that one rank serves, with their part of every KV cache."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlxcluster.arrays import Array, Backend
from mlxcluster.errors import InputError
from mlxcluster.lm.backend import ModelBackend, load_model
from mlxcluster.lm.decoder import Tokens, indices
from mlxcluster.lm.families import Family, family_of, head_features
from mlxcluster.lm.history import History, Span
from mlxcluster.lm.predictor import apply_adapter
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.stack import Stack

# Our mixers assume these values. `Predictor` finds out by running the library's forward pass,
# which a rank that holds part of a model cannot.
_ASSUMED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "partial_rotary_factor": 1,
    "rope_traditional": False,
}


class Piece(NamedTuple):
    """A sequence's share of a batch."""

    sequence: int
    start: int
    tokens: int
    predicts: bool  # Whether the logits after its last token are wanted.
    adapted: bool  # Whether the adapter applies, if there is one.


class Change(NamedTuple):
    """A sequence starts with a copy of another's first tokens or, with no source, is forgotten."""

    sequence: int
    source: int | None = None
    tokens: int = 0


def servable_family(source: ModelSource) -> Family:
    config = source.config | (source.config.get("rope_parameters") or {})
    if not (family := family_of(source.config)):
        raise InputError(
            f"{source.name} ({source.model_type}) cannot be served. That takes a Llama, Qwen2, "
            "Qwen3, LFM2 or GPT-2 model, with no sliding window and no dynamic RoPE."
        )
    for key, value in _ASSUMED.items():
        if config.get(key) not in (None, value):
            raise InputError(f"{source.name} cannot be served, since it sets {key}.")
    return family


def block_of(name: str) -> int | None:
    """The number of the block that a tensor or a module belongs to."""
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None


class Stage:
    """With `ends`, it also holds the embedding and the head. Its arrays are those of its `xp`."""

    def __init__(
        self, source: ModelSource, xp: Backend, dtype: str, blocks: range, *, ends: bool
    ) -> None:
        def is_mine(name: str) -> bool:
            return ends if (block := block_of(name)) is None else block in blocks

        family = servable_family(source)
        network = load_model(source, xp, dtype, frozen=True, only=is_mine)
        apply_adapter(network, source, xp, dtype, is_mine)
        twin = network.twin(compiled=False)
        self.network: ModelBackend = twin or network
        self.xp: Backend = twin.xp if twin else xp
        self._dtype = dtype
        self._stack = Stack(self.network, self.xp, family, head_features(source.config), blocks)
        self._histories: dict[int, History] = {}

    def embed(self, tokens: Tokens, pieces: Sequence[Piece]) -> Array:
        with self.xp.inference():
            return self._stack.embed(tokens, self._positions(pieces))

    def run(self, hidden_nd: Array, pieces: Sequence[Piece], changes: Sequence[Change]) -> Array:
        with self.xp.inference():
            for sequence, source, tokens in changes:
                if source is None:
                    self._histories.pop(sequence, None)
                else:
                    self._histories[sequence] = self._histories[source].prefix(tokens)
            spans = self._spans(pieces)
            self.network.lora_gate.weights_n1 = self._lora_weights(pieces)
            hidden_nd = self._stack.run(
                hidden_nd,
                self._positions(pieces),
                lambda mixer, _, x_nd, rotate: mixer.advance(x_nd, rotate, spans),
            )
            self.xp.eval(hidden_nd)
            return hidden_nd

    def predicting(self, hidden_nd: Array, pieces: Sequence[Piece]) -> Array:
        """The rows from which a next token is wanted."""
        ends = itertools.accumulate(piece.tokens for piece in pieces)
        rows = [end - 1 for end, piece in zip(ends, pieces, strict=True) if piece.predicts]
        if len(rows) == hidden_nd.shape[0] or not rows:
            return hidden_nd[: len(rows)]
        return self.xp.take(hidden_nd, indices(self.xp, rows))

    def logits(self, hidden_nd: Array) -> Array:
        with self.xp.inference():
            return self._stack.logits(hidden_nd)

    def forget_all(self) -> None:
        self._histories.clear()

    def _spans(self, pieces: Sequence[Piece]) -> list[Span]:
        spans, row = [], 0
        for sequence, start, tokens, *_ in pieces:
            history = self._histories.setdefault(sequence, History(self.xp))
            spans.append(Span(history, slice(row, row + tokens), start, start + tokens))
            row += tokens
        return spans

    def _positions(self, pieces: Sequence[Piece]) -> Array:
        return indices(self.xp, [p.start + t for p in pieces for t in range(p.tokens)])

    def _lora_weights(self, pieces: Sequence[Piece]) -> Array | None:
        if all(piece.adapted for piece in pieces):
            return None
        weights = np.repeat([float(p.adapted) for p in pieces], [p.tokens for p in pieces])
        return self.xp.astype(self.xp.asarray(weights[:, None]), self._dtype)
