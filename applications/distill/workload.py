"""On-policy distillation on one rank: sample, have the teacher score, and learn.

Sampling and learning are shared among the student's ranks as in GRPO. Between the two, every rank
has the step's tokens, and the teacher's ranks score them.
"""

import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from applications.distill.loss import reverse_kl
from applications.distill.settings import DistillSettings
from applications.distill.teacher import Sample, Teacher
from applications.inputs import Inputs
from applications.text_workload import TextWorkload
from evaluation.intervals import mean
from evaluation.rewards import Completion, Reward, total
from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.layout import RingLayout
from mlxcluster.algorithms.objective import Sums
from mlxcluster.algorithms.replica import Replica
from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.cluster import telemetry
from mlxcluster.collectives import Group
from mlxcluster.lm import Sampling, Tokenizer
from mlxcluster.lm.budget import Batching
from mlxcluster.lm.datum import Datum, count_trained
from mlxcluster.lm.gradient import Gradient
from mlxcluster.lm.source import ModelSource
from mlxcluster.optim import State
from mlxcluster.rl.coordinator import RolloutCoordinator
from mlxcluster.rl.rollouts import (
    VALIDATION,
    Rollout,
    RolloutOptions,
    RolloutRequest,
    Rollouts,
    ScoredGroup,
)
from mlxcluster.rl.worker import RolloutWorker, Scores
from mlxcluster.settings import options
from mlxcluster.training import sampler
from mlxcluster.training.application import Record, Records
from mlxcluster.training.prompts import Prompt
from mlxcluster.training.sampler import Draw

# Ranks that were started by hand could differ in these, and would compute other steps.
SHARED = ["seed", "prompts_per_step", "group_size", "max_tokens", "temperature", "balance"]
SHARED += ["teacher_on"]


@dataclass(frozen=True)
class Batch:
    groups: list[Rollouts]
    teacher_log_probs: dict[Sample, list[float]]

    def data(self) -> list[Datum]:
        data = []
        for group in self.groups:
            for tokens in group.completions:
                scores = self.teacher_log_probs[Sample(tuple(group.prompt), tuple(tokens))]
                scored = tokens[: len(scores)]
                data.append(Datum.completing(group.prompt, scored, teacher_log_probs=scores))
        return data


class DistillWorkload(TextWorkload):
    def __init__(
        self,
        inputs: Inputs[DistillSettings, Prompt],
        max_tokens: int,
        teacher: ModelSource,
        rewards: Sequence[Reward],
        xp: Backend,
        dtype: str,
    ) -> None:
        super().__init__(inputs, xp, dtype, teacher)
        self._inputs, self._settings = inputs, inputs.settings
        tokenizer, temperature = inputs.chats.tokenizer, inputs.settings.temperature
        self._sampling = Sampling(max_tokens, tokenizer.end_tokens, temperature, scored=True)
        self._grader = _TaskGrader(rewards, tokenizer)

    def load(self, layout: RingLayout, group: Group) -> None:
        settings = self._settings
        group.agree({options(DistillSettings)[x].flag: getattr(settings, x) for x in SHARED})
        super().load(layout, group)
        assert layout.scorer
        uncounted = self._uncounted_bytes + self._model.predictor.copy_weights(0)
        self._teacher = Teacher(Replica(layout.scorer, group), self._scorer, settings, uncounted)
        how = RolloutOptions(
            seed=settings.seed,
            lag=0,
            resample_tied=0,
            scale_rewards="none",
            mask_truncated=False,
            balance=settings.balance,
            learns_from_ties=True,
        )
        worker = RolloutWorker(self._model, self._sampling, self._grader, self._budget, how)
        is_joint = self._replica.ring.is_first and not settings.is_asynchronous
        ranks = sorted(ring[0] for ring in layout.rings)
        firsts = (self._replica.firsts, ranks) if is_joint else (Group(), [0])
        self._coordinator = RolloutCoordinator(worker, *firsts)

    def _unload(self) -> None:
        super()._unload()
        for user in ("_teacher", "_coordinator"):
            vars(self).pop(user, None)

    def check_fleet(self, weights: Params, group: Group) -> None:
        super().check_fleet(weights, group)
        self._teacher.check()

    def collect(
        self, weights: Params, step: int, draws: Sequence[Draw], group: Group | None = None
    ) -> tuple[Batch, Records]:
        train, rows = self._inputs.train, self._settings.group_size
        requests = [RolloutRequest(step, position, train[i], rows) for position, i in draws]
        mine: list[Rollouts] = []

        def roll_out() -> Records:
            groups, scored = self._coordinator.step(weights, step, lambda _: requests)
            mine.extend(groups)
            return _with_tokens(scored)

        records = self._lead(weights, roll_out)
        telemetry.update(status="scoring")
        return Batch(mine, self._teach(requests, records)), records

    def gradient_sums(self, params: Params, batch: Batch) -> Sums:
        """Where the student is split, every stage calls it, and only the first has any data."""
        began, data = time.perf_counter(), batch.data() if batch else []
        found = self._budget.shrinking("learning", self._differentiate, params, data)
        if data:
            self._coordinator.record_learning(batch.groups, time.perf_counter() - began)
        return Sums(found.grads, {"loss": 0.0} | found.sums, float(count_trained(data)))

    def tokens(self, batch: Batch, records: Records) -> int:
        """The tokens that this rank sampled."""
        return sum(line["tokens"] for group in records for line in group)

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        score = functools.partial(self._score, algorithm.weights(state))
        if algorithm.setup.joint:
            records = score(range(examples))
        else:
            records = sampler.in_turn(algorithm.group, examples, score)
        return {f"val_{name}": value for name, value in self.measure(records).items()}, records

    def measure(self, records: Records) -> Record:
        lines = [line for group in records for line in group]
        tokens = sum(line["tokens"] for line in lines)
        metrics = {
            "kl": math.fsum(line["kl"] * line["tokens"] for line in lines) / tokens,
            "completion_tokens": tokens / len(lines),
            "truncated": mean(line["truncated"] for line in lines),
        }
        if self._grader.rewards:
            metrics["reward"] = mean(line["reward"] for line in lines)
        return metrics

    def _score(self, params: Params, examples: Sequence[int]) -> Records:
        requests = [RolloutRequest(VALIDATION, i, self._inputs.held_out[i], 1) for i in examples]
        if not requests:
            return []
        roll_out = functools.partial(self._coordinator.roll_out, params, requests, VALIDATION)
        records = self._lead(params, lambda: _with_tokens(roll_out()))
        self._teach(requests, records)
        return records

    def _teach(
        self, requests: Sequence[RolloutRequest], records: Records
    ) -> dict[Sample, list[float]]:
        """The teacher's log-probabilities. Each line gives up its tokens, and gets its `kl`."""
        lines = [
            (Sample(tuple(request.prompt.tokens), tuple(line.pop("ids"))), line)
            for request, group in zip(requests, records, strict=True)
            for line in group
        ]
        found = self._teacher.score([sample for sample, _ in lines])
        for sample, line in lines:
            pairs = zip(line.pop("log_probs"), found[sample], strict=False)
            line["kl"] = mean(student - teacher for student, teacher in pairs)
            line.pop("advantage", None)  # Of the task's reward, which is not learned from.
        return found

    def _differentiate(self, params: Params, data: Sequence[Datum]) -> Gradient:
        model, batching = self._model, Batching()
        if data:
            longest_prompt = max(datum.shared_prefix for datum in data)
            lengths = [[datum.trained for datum in data]]
            batching = self._budget.to_learn(longest_prompt, lengths, self._settings.group_size)
        rows, model.recomputes, in_flight = batching
        loss, temperature = self._loss, self._settings.temperature
        return model.forward_backward(params, data, loss, temperature, rows, in_flight)

    def _loss(self, log_probs: Array, extras: Params) -> Params:
        return reverse_kl(self._xp, log_probs, extras)


def _with_tokens(groups: Sequence[ScoredGroup]) -> Records:
    return [
        [
            line | {"ids": row.tokens, "log_probs": row.log_probs}
            for line, row in zip(group.lines, group.rows, strict=True)
        ]
        for group in groups
    ]


@dataclass(frozen=True)
class _TaskGrader:
    """The task's rewards, if it has any."""

    rewards: Sequence[Reward]
    tokenizer: Tokenizer

    def score(self, request: RolloutRequest, rows: Sequence[Rollout]) -> Scores:
        completions = [Completion.of(row.tokens, request.prompt, self.tokenizer) for row in rows]
        by_reward = [reward.score(request.prompt.example, completions) for reward in self.rewards]
        return [
            {
                "prompt": request.prompt.example.prompt,
                "completion": completion.text,
                "reward": total(self.rewards, [scores[g] for scores in by_reward]),
                "tokens": len(completion.tokens),
                "truncated": completion.truncated,
            }
            for g, completion in enumerate(completions)
        ]

    def lines(
        self, request: RolloutRequest, rows: Sequence[Rollout], scores: Scores
    ) -> list[Record]:
        return scores
