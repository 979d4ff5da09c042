"""Supervised fine-tuning: the mean cross-entropy of what the assistant says, over a step's tokens.

A rank that holds the whole model packs its sequences into micro-batches. `plan.py` gives the same
data and loss to the model's segments, where it is split.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from applications.common import before_and_after
from applications.inputs import Inputs, TextWorkload
from applications.sft.settings import SftSettings
from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.lm.datum import Datum, count_inputs, count_trained, cross_entropy
from mlxcluster.optim import State
from mlxcluster.training.answers import Answered
from mlxcluster.training.application import Record, Records, Summary
from mlxcluster.training.encoded import Encoded
from mlxcluster.training.run_folder import RunFolder
from mlxcluster.training.sampler import Draw, in_turn

SftInputs: TypeAlias = Inputs[SftSettings, Answered]


class SftWorkload(TextWorkload):
    def __init__(self, inputs: SftInputs, xp: Backend, dtype: str) -> None:
        super().__init__(inputs, xp, dtype, inputs.longest)
        self._inputs = inputs

    def collect(
        self, weights: Params, step: int, draws: Sequence[Draw], group: Group | None = None
    ) -> tuple[list[Datum], Records]:
        data = examples_data(self._inputs.train, [draw.example for draw in draws])
        return data, [[] for _ in draws]

    def gradient_sums(self, params: Params, batch: list[Datum]) -> Sums:
        found = self._model.forward_backward(params, batch, cross_entropy)
        return Sums(found.grads, found.sums, count_trained(batch))

    def tokens(self, batch: list[Datum], records: Records) -> int:
        return count_inputs(batch)

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        records = in_turn(algorithm.group, examples, partial(self._score, algorithm.weights(state)))
        total = sum(line["loss"] * line["tokens"] for [line] in records)
        return {"val_loss": total / sum(line["tokens"] for [line] in records)}, records

    def _score(self, params: Params, examples: Sequence[int]) -> Records:
        predictor, records = self._model.at(params), []
        for answered in (self._inputs.held_out[i] for i in examples):
            log_probs = np.concatenate(predictor.log_probs(answered.data))
            line = {"loss": -float(log_probs.mean()), "tokens": len(log_probs)}
            records.append([{"prompt": answered.example.prompt, **line}])
        return records


def outcome(folder: RunFolder) -> Summary:
    return before_and_after(folder, "loss", ".3f", "answers")


def examples_data(
    answered: Encoded[Answered] | Sequence[Answered], examples: Sequence[int]
) -> list[Datum]:
    return [datum for i in examples for datum in answered[i].data]
