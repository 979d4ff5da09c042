"""Supervised fine-tuning: the mean cross-entropy of what the assistant says, over a step's tokens.

Under fsdp's stage 3 and ep, `plan.py` gives the same data and loss to the model's segments.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from applications.common import before_and_after
from applications.inputs import Inputs
from applications.sft.settings import SftSettings
from applications.text_workload import TextWorkload
from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.lm.budget import Batching
from mlxcluster.lm.datum import PACKED_TOKENS, Datum, count_inputs, count_trained, cross_entropy
from mlxcluster.lm.gradient import Launched
from mlxcluster.optim import State
from mlxcluster.training.answers import Answered
from mlxcluster.training.application import Record, Records, Summary
from mlxcluster.training.encoded import Encoded
from mlxcluster.training.run_folder import RunFolder
from mlxcluster.training.sampler import Draw, in_turn

T = TypeVar("T")
SftInputs: TypeAlias = Inputs[SftSettings, Answered]


class SftWorkload(TextWorkload):
    def __init__(self, inputs: SftInputs, xp: Backend, dtype: str) -> None:
        super().__init__(inputs, xp, dtype)
        self._inputs = inputs

    def collect(
        self, weights: Params, step: int, draws: Sequence[Draw], group: Group | None = None
    ) -> tuple[list[Datum], Records]:
        data = examples_data(self._inputs.train, [draw.example for draw in draws])
        return data, [[] for _ in draws]

    def gradient_sums(self, params: Params, batch: list[Datum]) -> Sums:
        found = self._budget.shrinking("learning", lambda: self._launch(params, batch).wait())
        return Sums(found.grads, found.sums, count_trained(batch))

    def while_launched(self, params: Params, batch: list[Datum], use: Callable[[Sums], T]) -> T:
        def attempt() -> T:
            launched = self._launch(params, batch)
            return use(Sums(launched.grads, launched.sums, count_trained(batch)))

        return self._budget.shrinking("learning", attempt)

    def _launch(self, params: Params, batch: list[Datum]) -> Launched:
        rows, self._model.recomputes, in_flight = self._batching(batch)
        return self._model.launch(params, batch, cross_entropy, 1.0, rows, in_flight)

    def tokens(self, batch: list[Datum], records: Records) -> int:
        return count_inputs(batch)

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        score_all = partial(in_turn, self._replica.firsts, examples, self._score)
        records = self._lead(algorithm.weights(state), score_all)
        total = sum(line["loss"] * line["tokens"] for [line] in records)
        return {"val_loss": total / sum(line["tokens"] for [line] in records)}, records

    def _score(self, examples: Sequence[int]) -> Records:
        held_out, records = self._inputs.held_out, []
        data = examples_data(held_out, examples)
        by_datum = iter(
            self._model.predictor.log_probs(data, micro_batch=self._batching(data).rows)
        )
        for answered in (held_out[i] for i in examples):
            log_probs = np.concatenate([next(by_datum) for _ in answered.data])
            line = {"loss": -float(log_probs.mean()), "tokens": len(log_probs)}
            records.append([{"prompt": answered.example.prompt, **line}])
        return records

    def _batching(self, data: Sequence[Datum]) -> Batching:
        """With 0 rows they are packed, which is fastest where memory and a pipeline allow it."""
        if not data:
            return Batching()
        lengths = [len(datum.tokens) for datum in data]
        most_tokens = self._budget.packed_tokens
        packed = min(len(data), max(1, most_tokens // max(lengths)))
        found = self._budget.to_learn(0, [lengths], most_rows=packed)
        if most_tokens == PACKED_TOKENS:
            return found if found.rows < packed else found._replace(rows=0)
        # Each size of micro-batch is compiled apart, so they are halves, quarters and so on.
        parts = 2 ** math.ceil(math.log2(len(data) / found.rows))
        return found._replace(rows=math.ceil(len(data) / parts))


def outcome(folder: RunFolder) -> Summary:
    return before_and_after(folder, "loss", ".3f", "answers")


def examples_data(
    answered: Encoded[Answered] | Sequence[Answered], examples: Sequence[int]
) -> list[Datum]:
    return [datum for i in examples for datum in answered[i].data]
