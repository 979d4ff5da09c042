"""Preference tuning: the mean of a loss over a step's pairs.

A micro-batch is one pair, whose prompt is computed once. The reference is the same model, bound to
the tensors of step 0, when an adapter adds nothing. Where the model is split, every stage makes
these calls, and only the first has any pairs.
"""

import functools
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypeAlias

import numpy as np

from applications.common import before_and_after
from applications.dpo.loss import METRICS, PairLoss, against, with_prompt
from applications.dpo.settings import DpoSettings
from applications.inputs import Inputs
from applications.text_workload import TextWorkload
from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.layout import RingLayout
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import NUMPY, Backend, Host, Params
from mlxcluster.collectives import Group
from mlxcluster.lm.budget import Batching
from mlxcluster.lm.datum import Datum, Rows, count_inputs
from mlxcluster.lm.gradient import Gradient
from mlxcluster.lm.holding import Holding
from mlxcluster.optim import State
from mlxcluster.training import sampler
from mlxcluster.training.application import Record, Records, Summary
from mlxcluster.training.pairs import Pair
from mlxcluster.training.run_folder import RunFolder

SIDES = ("chosen", "rejected")
PAIR_ROWS = len(SIDES)

DpoInputs: TypeAlias = Inputs[DpoSettings, Pair]


class Drawn(NamedTuple):
    pair: Pair
    reference: Host  # A row of the workload's table: NaN until the pair is first scored.
    mean_tokens: float  # Of its whole step's chosen sequences, for ORPO.


class DpoWorkload(TextWorkload):
    def __init__(self, inputs: DpoInputs, xp: Backend, dtype: str) -> None:
        super().__init__(inputs, xp, dtype)
        self._inputs, self._settings = inputs, inputs.settings
        self._loss = PairLoss(xp, inputs.settings.loss, inputs.settings.beta)
        self._references = np.full((len(inputs.train), PAIR_ROWS), np.nan, np.float32)
        self._positions, self._mean_tokens = range(0), 0.0
        mean_tokens = _mean_tokens(inputs.held_out)
        self._held_out = [
            Drawn(pair, np.full(PAIR_ROWS, np.nan, np.float32), mean_tokens)
            for pair in inputs.held_out
        ]

    def load(self, layout: RingLayout, group: Group) -> None:
        group.agree({"--loss": self._settings.loss, "--beta": self._settings.beta})
        super().load(layout, group)

    def _load(self, holding: Holding) -> None:
        super()._load(holding)
        has_reference = self._settings.has_reference
        self._reference = self._model.own(self.initial_params) if has_reference else {}

    def _unload(self) -> None:
        super()._unload()
        self._reference = {}

    def begin(self, positions: range) -> None:
        if not self._settings.has_reference and positions != self._positions:
            train, seed = self._inputs.train, self._settings.seed
            draws = sampler.draws(seed, len(train), positions.start, len(positions))
            self._mean_tokens = _mean_tokens([train[draw.example] for draw in draws])
            self._positions = positions

    def collect(
        self, weights: Params, step: int, draws: Sequence[sampler.Draw], group: Group | None = None
    ) -> tuple[list[Drawn], Records]:
        train = self._inputs.train
        batch = [Drawn(train[i], self._references[i], self._mean_tokens) for _, i in draws]
        return batch, [[] for _ in draws]

    def tokens(self, batch: list[Drawn], records: Records) -> int:
        return sum(count_inputs(drawn.pair.data) for drawn in batch)

    def gradient_sums(self, params: Params, batch: list[Drawn]) -> Sums:
        if self._settings.has_reference:
            reference = self._model.at(self._reference)
            reference.ring.lead(functools.partial(self._keep_as_reference, batch))
        data = [datum for drawn in batch for datum in self._data(drawn)]
        found = self._budget.shrinking("learning", self._differentiate, params, data)
        return Sums(found.grads, dict.fromkeys(METRICS, 0.0) | found.sums, len(batch))

    def _differentiate(self, params: Params, data: list[Datum]) -> Gradient:
        batching = Batching()
        if data:
            longest = max(len(datum.tokens) for datum in data)
            own = max(len(datum.tokens) - datum.shared_prefix for datum in data)
            batching = self._budget.to_learn(longest - own, [[own] * PAIR_ROWS])
        _, self._model.recomputes, in_flight = batching
        return self._model.forward_backward(params, data, self._loss, 1.0, PAIR_ROWS, in_flight)

    def _keep_as_reference(self, batch: Sequence[Drawn]) -> None:
        """Score, with the model as it is now bound, the pairs that this rank has not yet."""
        unscored = [drawn for drawn in batch if np.isnan(drawn.reference).any()]
        found = self._log_probs([drawn.pair.data for drawn in unscored])
        for drawn, both in zip(unscored, found, strict=True):
            drawn.reference[:] = [x.mean(dtype=np.float64) for x in both]

    def _data(self, drawn: Drawn) -> list[Datum]:
        if self._settings.has_reference:
            return against(drawn.pair, drawn.reference.tolist())
        return with_prompt(drawn.pair, drawn.mean_tokens)

    def _log_probs(self, pairs: Sequence[Sequence[Datum]]) -> list[list[Host]]:
        data = [datum for pair in pairs for datum in pair]
        found = self._model.predictor.log_probs(data, micro_batch=PAIR_ROWS)
        return [found[i : i + PAIR_ROWS] for i in range(0, len(found), PAIR_ROWS)]

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        firsts = self._replica.firsts
        if self._settings.has_reference:
            mine = self._held_out[firsts.rank : examples : firsts.size]  # As `in_turn` deals them.
            self._lead(self._reference, functools.partial(self._keep_as_reference, mine))
        score_all = functools.partial(sampler.in_turn, firsts, examples, self._score)
        records = self._lead(algorithm.weights(state), score_all)
        return {f"val_{name}": fmean(line[name] for [line] in records) for name in METRICS}, records

    def _score(self, examples: Sequence[int]) -> Records:
        batch, records = [self._held_out[i] for i in examples], []
        pairs = [self._data(drawn) for drawn in batch]
        loss = PairLoss(NUMPY, self._settings.loss, self._settings.beta)
        for drawn, data, both in zip(batch, pairs, self._log_probs(pairs), strict=True):
            sums, pair = loss(np.concatenate(both), Rows(data).extras), drawn.pair
            line: Record = {"prompt": pair.example.prompt} | {k: float(x) for k, x in sums.items()}
            for side, datum, own, log_probs in zip(SIDES, pair.data, data, both, strict=True):
                line[f"{side}_log_prob"] = float(np.sum(log_probs * own.extras["is_answer"]))
                line[f"{side}_tokens"] = datum.trained
            records.append([line])
        return records


def outcome(folder: RunFolder) -> Summary:
    return (
        before_and_after(folder, "loss", ".3f", "pairs")
        | before_and_after(folder, "accuracy", ".1%", "pairs")
        | before_and_after(folder, "margin", "+.3f", "pairs")
    )


def _mean_tokens(pairs: Sequence[Pair]) -> float:
    return count_inputs([pair.chosen for pair in pairs]) / max(len(pairs), 1)
