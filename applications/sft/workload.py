"""Supervised fine-tuning: the cross-entropy of what the assistant says, and not of the prompts.

The loss is the mean over all trained tokens of a step. Sequences run one at a time, so nothing
is padded and memory is that of the longest. A model that is split over the ranks runs as
segments instead, on padded micro-batches.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from applications.common import LanguageWorkload, before_and_after
from applications.inputs import Inputs, TextWorkload
from applications.sft.settings import SftSettings
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.lm.chat import Datum
from mlxcluster.models.decoder import NO_TARGET, TokenBatch
from mlxcluster.models.language import Language
from mlxcluster.training.answers import Answered
from mlxcluster.training.application import Record, Summary
from mlxcluster.training.run_folder import RunFolder
from mlxcluster.training.sampler import Draw

SftInputs: TypeAlias = Inputs[SftSettings, Answered]


class SftWorkload(TextWorkload):
    def __init__(self, inputs: SftInputs, xp: Backend, dtype: str) -> None:
        super().__init__(inputs, xp, dtype, inputs.longest)
        self._inputs = inputs

    def collect(
        self, params: Params, step: int, draws: Sequence[Draw]
    ) -> tuple[list[Datum], list[list[Record]]]:
        return _drawn(self._inputs, draws), [[] for _ in draws]

    def gradient_sums(self, params: Params, batch: list[Datum]) -> Sums:
        xp = self._model.xp
        grads, total = {name: xp.zeros(x.shape) for name, x in params.items()}, 0.0
        for datum in batch:
            found, loss = self._gradient(params, datum)
            grads = {name: grad + found[name] for name, grad in grads.items()}
            xp.eval(grads)
            total += loss
        return Sums(grads, {"loss": total}, sum(sum(datum.loss_mask) for datum in batch))

    def tokens(self, batch: list[Datum], records: Sequence[Sequence[Record]]) -> int:
        return sum(len(datum.tokens) - 1 for datum in batch)

    def validate(self, params: Params, examples: Sequence[int]) -> list[list[Record]]:
        predictor, records = self._model.at(params), []
        for answered in (self._inputs.held_out[i] for i in examples):
            trained = []
            for datum in answered.data:
                prompt, rest, mask = _split(datum)
                trained.append(predictor.xp.to_host(predictor.score(prompt, [rest]))[mask])
            log_probs = np.concatenate(trained)
            line = {"loss": -float(log_probs.mean()), "tokens": len(log_probs)}
            records.append([{"prompt": answered.example.prompt, **line}])
        return records

    def measure(self, records: Sequence[Sequence[Record]], *, validation: bool) -> Record:
        if not validation:
            return {}
        total = sum(line["loss"] * line["tokens"] for [line] in records)
        return {"val_loss": total / sum(line["tokens"] for [line] in records)}

    def _gradient(self, params: Params, datum: Datum) -> tuple[Params, float]:
        xp = self._model.xp
        prompt, rest, mask = _split(datum)
        weights = xp.asarray(np.array(mask, np.float32))

        def loss(log_probs: Array) -> tuple[Array, Params]:
            total = -xp.sum(log_probs * weights)
            return total, {"loss": total}

        grads, [extras] = self._model.gradient(params, prompt, [([rest], loss)], 1.0)
        return grads, float(extras["loss"])


class SplitSftWorkload(LanguageWorkload):
    def __init__(self, inputs: SftInputs, language: Language) -> None:
        super().__init__(language)
        self._inputs = inputs

    def batch(self, step: int, draws: Sequence[Draw]) -> TokenBatch:
        return _padded(_drawn(self._inputs, draws))

    def tokens(self, batch: TokenBatch) -> int:
        """A row's padding follows its last target."""
        lengths = np.arange(1, batch.targets_bt.shape[1] + 1)
        return int(np.where(batch.targets_bt == NO_TARGET, 0, lengths).max(axis=1).sum())

    def held_out(self, examples: Sequence[int]) -> TokenBatch:
        return _padded([datum for i in examples for datum in self._inputs.held_out[i].data])


def outcome(folder: RunFolder) -> Summary:
    return before_and_after(folder, "loss", ".3f", "answers")


def _drawn(inputs: SftInputs, draws: Sequence[Draw]) -> list[Datum]:
    return [datum for draw in draws for datum in inputs.train[draw.example].data]


def _split(datum: Datum) -> tuple[list[int], list[int], list[bool]]:
    """The tokens that need no logits, and the rest with their mask."""
    start = datum.start
    return datum.tokens[:start], datum.tokens[start:], datum.loss_mask[start:]


def _padded(data: Sequence[Datum]) -> TokenBatch:
    shape = len(data), max(len(datum.tokens) for datum in data) - 1
    inputs, targets = np.zeros(shape, np.int32), np.full(shape, NO_TARGET, np.int32)
    for row, (tokens, loss_mask) in enumerate(data):
        inputs[row, : len(tokens) - 1] = tokens[:-1]
        targets[row, : len(tokens) - 1] = np.where(loss_mask[1:], tokens[1:], NO_TARGET)
    return TokenBatch(inputs, targets)
