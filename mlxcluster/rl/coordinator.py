"""The rollout coordinator: spreads one step's sampling and learning over the ranks.

The first rank of each copy of the model runs one, and all come to the same decisions. Sampling is
load-balanced by measured throughput. The tokens and rewards, which are small, are then
all-gathered, and the backward passes are balanced again with the completions' lengths known. So a
group may be sampled on some ranks and learned from on others, and no result depends on where.

With a lag, sampling is for a later step. No barrier then separates the two phases, and one rank
can sample while another learns.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlxcluster.algorithms.nodes import rank_speeds
from mlxcluster.arrays import Params, capacity
from mlxcluster.collectives import Group
from mlxcluster.rl.advantages import advantages
from mlxcluster.rl.balancing import Assignment, Piece, Speed, Work, assign, idle_seconds
from mlxcluster.rl.rollouts import Rollout, RolloutRequest, Rollouts, ScoredGroup
from mlxcluster.rl.throughput import (
    LEARNING_PASSES,
    PROMPT_WEIGHT,
    Throughput,
    decoding_tokens,
    overlapped,
    sampling_speeds,
)
from mlxcluster.rl.worker import RolloutWorker, Scores

PHASES = "sampling", "learning"


class _Part(NamedTuple):
    """What one rank has sampled of a request."""

    request: int
    first_row: int
    rows: list[Rollout]
    scores: Scores | None  # Only if these are all of the request's rows.


class RolloutCoordinator:
    def __init__(self, worker: RolloutWorker, group: Group, ranks: Sequence[int]) -> None:
        """`ranks` are the group's in the whole job, which has more where the model is split."""
        self.group, self._worker, self._ranks = group, worker, ranks
        self._xp, self._options = worker.model.xp, worker.options
        balances = self._options.balance and group.size > 1
        speeds = rank_speeds(group, self._xp) if balances else [1.0] * group.size
        benchmarks = [1 / flops for flops in speeds]
        self._throughput = {phase: Throughput(benchmarks, adapts=balances) for phase in PHASES}
        # This rank's newest timings, which the others get with its next rollouts.
        self._new_token_s: dict[str, float] = {}
        self._new_benchmark: float | None = None
        self._lengths = [worker.sampling.max_tokens]  # Of the last completions.
        self._ready: dict[int, list[ScoredGroup]] = {}  # By step.
        self._pending: tuple[list[RolloutRequest], list[_Part], int] | None = None

    def step(
        self, params: Params, step: int, requests_of: Callable[[int], list[RolloutRequest]]
    ) -> tuple[list[Rollouts], list[ScoredGroup]]:
        """What this rank is to learn from, and all the step's groups."""
        if self._pending:
            for group in self._gather(*self._pending):
                self._ready.setdefault(group.request.step, []).append(group)
            self._pending = None
        scored = self._ready.pop(step, None) or self.roll_out(params, requests_of(step), step)
        self._resample_ties(params, scored, step)
        by_group = advantages([group.rewards for group in scored], self._options.scale_rewards)
        for group, found in zip(scored, by_group, strict=True):
            for line, advantage in zip(group.lines, found, strict=True):
                line["advantage"] = advantage

        groups = [group.rollouts(self._options.mask_truncated) for group in scored]
        groups = [group for group in groups if group.completions]
        to_learn = [self._learning_work(group) for group in groups]
        ahead = range(step + 1, step + self._options.lag + 1)
        later = [request for s in ahead if s not in self._ready for request in requests_of(s)]
        token_seconds = self._learning_token_seconds()
        if later:
            sampling, learning = overlapped(
                self._sampling_work(later), to_learn, self._sampling_speeds(), token_seconds
            )
            idle_s = idle_seconds(sampling, learning)
            self._pending = later, self._sample(params, later, sampling, idle_s), step
        else:
            learning = assign(to_learn, list(map(Speed, token_seconds)))
            idle_s = idle_seconds(learning)
        mine = self._own_pieces("learning", learning, to_learn, idle_s)
        return [groups[piece.group].part(piece.rows) for piece in mine], scored

    def roll_out(
        self, params: Params, requests: list[RolloutRequest], step: int
    ) -> list[ScoredGroup]:
        sampling = assign(self._sampling_work(requests), self._sampling_speeds())
        parts = self._sample(params, requests, sampling, idle_seconds(sampling))
        return self._gather(requests, parts, step)

    def record_learning(self, batch: Sequence[Rollouts], seconds: float) -> None:
        tokens = sum(prompt + sum(rows) for prompt, rows in map(self._learning_work, batch))
        if tokens:
            self._new_token_s["learning"] = seconds / tokens

    def _resample_ties(self, params: Params, scored: list[ScoredGroup], step: int) -> None:
        for attempt in range(1, self._options.resample_tied + 1):
            tied = [i for i, group in enumerate(scored) if group.is_tied]
            if not tied:
                return
            requests = [scored[i].request._replace(attempt=attempt) for i in tied]
            for i, group in zip(tied, self.roll_out(params, requests, step), strict=True):
                scored[i] = group

    def _own_pieces(
        self,
        phase: str,
        assignment: Assignment,
        work: Sequence[Work],
        idle_s: list[float],
        start_tokens: float = 0,
    ) -> list[Piece]:
        """A rank that has long been assigned nothing also benchmarks its hardware here."""
        throughput, rank = self._throughput[phase], self.group.rank
        mine = throughput.with_trials(assignment.by_rank, work, idle_s, start_tokens)[rank]
        if throughput.wants_benchmark(rank) and not self._new_benchmark:
            self._new_benchmark = 1 / capacity.sustained_flops(self._xp)
        return mine

    def _sample(
        self,
        params: Params,
        requests: list[RolloutRequest],
        assignment: Assignment,
        idle_s: list[float],
    ) -> list[_Part]:
        work, start_tokens = self._sampling_work(requests), decoding_tokens(max(self._lengths))
        mine = self._own_pieces("sampling", assignment, work, idle_s, start_tokens)
        if self._worker.keeps_groups_whole:
            mine = [Piece(i, range(requests[i].rows)) for i, _ in mine]
        began = time.perf_counter()
        found = self._worker.sample(params, [(requests[i], rows) for i, rows in mine])
        parts = []
        for (i, rows), sampled in zip(mine, found, strict=True):
            is_whole = len(rows) == requests[i].rows
            scores = self._worker.grader.score(requests[i], sampled) if is_whole else None
            to_send = [row._replace(environment=None) for row in sampled]
            parts.append(_Part(i, rows.start, to_send, scores))
        lengths = [len(row.tokens) for sampled in found for row in sampled]
        if lengths:
            tokens = sum(len(requests[i].prompt.tokens) for i, _ in mine) + sum(lengths)
            tokens += decoding_tokens(max(lengths))
            self._new_token_s["sampling"] = (time.perf_counter() - began) / tokens
        return parts

    def _gather(
        self, requests: list[RolloutRequest], mine: list[_Part], step: int
    ) -> list[ScoredGroup]:
        """All ranks' parts, joined. A split group is scored by the rank that has its first row."""
        rows: list[dict[int, Rollout]] = [{} for _ in requests]
        ranks: list[dict[int, int]] = [{} for _ in requests]
        scores: dict[int, Scores] = {}
        reports = self.group.gather_json([mine, self._new_token_s, self._new_benchmark])
        self._new_token_s, self._new_benchmark = {}, None
        for rank, (parts, token_seconds, benchmark) in enumerate(reports):
            self._observe(rank, token_seconds, benchmark)
            for i, first, sampled, their_scores in parts:
                rows[i].update(enumerate((Rollout(*row) for row in sampled), first))
                ranks[i].update(enumerate([rank] * len(sampled), first))
                if their_scores is not None:
                    scores[i] = their_scores
        groups = [[each[g] for g in range(len(each))] for each in rows]
        self._lengths = [len(row.tokens) for group in groups for row in group]

        split = [i for i in range(len(requests)) if i not in scores]
        if split:
            own = [i for i in split if ranks[i][0] == self.group.rank]
            late = [(i, self._worker.grader.score(requests[i], groups[i])) for i in own]
            scores.update(pair for theirs in self.group.gather_json(late) for pair in theirs)
        scored = [
            self._worker.scored_group(request, groups[i], scores[i], step)
            for i, request in enumerate(requests)
        ]
        if self.group.size > 1 or self._ranks[0]:
            for group, by_row in zip(scored, ranks, strict=True):
                for g, line in enumerate(group.lines):
                    line["rank"] = self._ranks[by_row[g]]
        return scored

    def _observe(self, rank: int, token_seconds: dict[str, float], benchmark: float | None) -> None:
        for phase, throughput in self._throughput.items():
            throughput.observe(rank, token_seconds.get(phase))
            if benchmark:
                throughput.observe_benchmark(rank, benchmark)

    def _sampling_speeds(self) -> list[Speed]:
        return sampling_speeds(self._throughput["sampling"].token_seconds(), max(self._lengths))

    def _learning_token_seconds(self) -> list[float]:
        """In the same unit as sampling's, since with a lag one is weighed against the other."""
        if self._throughput["learning"].is_measured:
            return self._throughput["learning"].token_seconds()
        return [LEARNING_PASSES * x for x in self._throughput["sampling"].token_seconds()]

    def _sampling_work(self, requests: Sequence[RolloutRequest]) -> list[Work]:
        usual = statistics.fmean(self._lengths)
        if self._worker.keeps_groups_whole:  # As one row, which no assignment can split.
            return [Work(len(each.prompt.tokens), [usual * each.rows]) for each in requests]
        return [Work(len(request.prompt.tokens), [usual] * request.rows) for request in requests]

    def _learning_work(self, group: Rollouts) -> Work:
        if self._options.learns_from_ties or any(group.advantages):
            return Work(PROMPT_WEIGHT * len(group.prompt), [*map(len, group.completions)])
        return Work(0, [0] * len(group.completions))
