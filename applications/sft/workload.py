"""Supervised fine-tuning: the mean cross-entropy of what the assistant says, over a step's tokens.

A rank that holds the whole model packs its sequences into micro-batches. `plan.py` gives the same
data and loss to the model's segments, where it is split.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from applications.common import before_and_after
from applications.inputs import Inputs, TextWorkload
from applications.sft.settings import SftSettings
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Backend, Params
from mlxcluster.lm.datum import Datum, count_inputs, count_trained, cross_entropy
from mlxcluster.training.answers import Answered
from mlxcluster.training.application import Record, Summary
from mlxcluster.training.encoded import Encoded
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
        data = examples_data(self._inputs.train, [draw.example for draw in draws])
        return data, [[] for _ in draws]

    def gradient_sums(self, params: Params, batch: list[Datum]) -> Sums:
        found = self._model.forward_backward(params, batch, cross_entropy)
        return Sums(found.grads, found.sums, count_trained(batch))

    def tokens(self, batch: list[Datum], records: Sequence[Sequence[Record]]) -> int:
        return count_inputs(batch)

    def validate(self, params: Params, examples: Sequence[int]) -> list[list[Record]]:
        predictor, records = self._model.at(params), []
        for answered in (self._inputs.held_out[i] for i in examples):
            log_probs = np.concatenate(predictor.log_probs(answered.data))
            line = {"loss": -float(log_probs.mean()), "tokens": len(log_probs)}
            records.append([{"prompt": answered.example.prompt, **line}])
        return records

    def measure(self, records: Sequence[Sequence[Record]], *, validation: bool) -> Record:
        if not validation:
            return {}
        total = sum(line["loss"] * line["tokens"] for [line] in records)
        return {"val_loss": total / sum(line["tokens"] for [line] in records)}


def outcome(folder: RunFolder) -> Summary:
    return before_and_after(folder, "loss", ".3f", "answers")


def examples_data(
    answered: Encoded[Answered] | Sequence[Answered], examples: Sequence[int]
) -> list[Datum]:
    return [datum for i in examples for datum in answered[i].data]
