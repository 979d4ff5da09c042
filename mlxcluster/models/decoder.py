"""What the built-in GPT-2 and Mixtral share: batches of tokens, attention and the loss.

Between segments, a batch is one array of (example, token, feature).
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxcluster.arrays import Array, Host
from mlxcluster.lm.datum import Datum
from mlxcluster.models.blueprint import Blueprint, Layer, Scope

NO_TARGET = -1


class TokenBatch(NamedTuple):
    """int32. Rows are padded on the right, where causal attention keeps padding from mattering."""

    tokens_bt: Host
    targets_bt: Host  # The token that should follow each, or NO_TARGET.


def padded(data: Sequence[Datum]) -> TokenBatch:
    shape = len(data), max(len(datum.tokens) for datum in data) - 1
    inputs, targets = np.zeros(shape, np.int32), np.full(shape, NO_TARGET, np.int32)
    for row, (tokens, loss_mask, *_) in enumerate(data):
        inputs[row, : len(tokens) - 1] = tokens[:-1]
        targets[row, : len(tokens) - 1] = np.where(loss_mask[1:], tokens[1:], NO_TARGET)
    return TokenBatch(inputs, targets)


def count_targets(batch: TokenBatch) -> float:
    return int(np.count_nonzero(batch.targets_bt != NO_TARGET))


def score_tokens(scope: Scope, logits_nv: Array) -> None:
    """The logits are of the positions that have a target."""
    xp, targets = scope.xp, scope.batch.targets_bt
    targets_n1 = xp.asarray(targets[targets != NO_TARGET][:, None])
    scope.sums["loss"] = -xp.sum(xp.log_softmax_at(xp.astype(logits_nv, "float32"), targets_n1))


def with_targets(scope: Scope, x_btd: Array) -> Array:
    """The rows that have a target, so that no logits are made for prompts or padding."""
    x_nd = x_btd.reshape(-1, x_btd.shape[-1])
    rows = np.flatnonzero(scope.batch.targets_bt != NO_TARGET).astype(np.int32)
    return x_nd if len(rows) == x_nd.shape[0] else scope.xp.take(x_nd, scope.xp.asarray(rows))


def attend(scope: Scope, q_bthd: Array, k_bthd: Array, v_bthd: Array) -> Array:
    xp, swap = scope.xp, (0, 2, 1, 3)
    mixed = xp.attention(*(xp.transpose(x, swap) for x in (q_bthd, k_bthd, v_bthd)))
    return xp.transpose(mixed, swap).reshape(*q_bthd.shape[:2], -1)


class Decoder(Blueprint):
    """A blueprint for a config in transformers' format."""

    def __init__(self, config: Mapping[str, Any], tokens: int) -> None:
        super().__init__(tokens)
        self.config = config
        self.std: float = config.get("initializer_range", 0.02)

    def embedding(self, path: str, width: int) -> Layer:
        table = self.tensor(f"{path}.weight", [self.config["vocab_size"], width], std=self.std)
        self.spend(0, width)

        def forward(scope: Scope, _: Array) -> Array:
            tokens_bt = scope.batch.tokens_bt
            rows = scope.xp.take(scope.tensors[table], scope.xp.asarray(tokens_bt.reshape(-1)))
            return rows.reshape(*tokens_bt.shape, width)

        return forward

    def projection(
        self,
        path: str,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
        gain: float = 1.0,
    ) -> Layer:
        return self.linear(path, inputs, outputs, self.std * gain, bias=bias, transposed=transposed)

    def spend_on_attention(self, features: int) -> None:
        self.spend(2 * self.positions * features, features)

    def head(self, norm: Layer, width: int, tied_to: str | None) -> None:
        vocabulary = self.config["vocab_size"]
        logits = self.linear(tied_to or "lm_head", width, vocabulary, self.std, bias=False)
        self.segment("lm_head", with_targets, norm, logits, score_tokens)
