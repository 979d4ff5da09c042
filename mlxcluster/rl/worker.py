"""The rollout worker: samples completions and scores them, on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from mlxcluster.arrays import Params
from mlxcluster.arrays.random import Stream
from mlxcluster.lm import LanguageModel, Sampling
from mlxcluster.lm.budget import Budget
from mlxcluster.rl.episodes import EpisodePlayer, Wanted
from mlxcluster.rl.rollouts import VALIDATION, Rollout, RolloutOptions, RolloutRequest, ScoredGroup
from mlxcluster.training.application import Record

Scores = list[Record]  # For each row, what the grader found. They travel as JSON.


class Grader(Protocol):
    """The application's rewards."""

    def score(self, request: RolloutRequest, rows: Sequence[Rollout]) -> Scores:
        """Called with a whole group, on one rank."""

    def lines(
        self, request: RolloutRequest, rows: Sequence[Rollout], scores: Scores
    ) -> list[Record]:
        """Each row's record, with at least `reward` and `truncated`. Called on every rank."""


@dataclass(frozen=True)
class RolloutWorker:
    model: LanguageModel
    sampling: Sampling
    grader: Grader
    budget: Budget
    options: RolloutOptions
    player: EpisodePlayer | None = None  # Without one, a rollout is a single turn.

    @property
    def keeps_groups_whole(self) -> bool:
        """Rewards may read a group's environments, which cannot leave their rank."""
        return bool(self.player and self.player.environments.have_state)

    def sample(
        self, params: Params, wanted: Sequence[tuple[RolloutRequest, range]]
    ) -> list[list[Rollout]]:
        """Many groups at once, so that a decoding step reads the weights for all of them."""
        if self.player:
            return self._play(self.player, params, wanted)
        found: list[list[Rollout]] = [[] for _ in wanted]
        longest = max((len(request.prompt.tokens) for request, _ in wanted), default=0)
        total_rows = sum(len(rows) for _, rows in wanted)
        max_tokens, seed = self.sampling.max_tokens, self.options.seed

        def next_batch(first: int) -> None:
            most_prompts, room = self.budget.to_sample(longest, max_tokens, total_rows)
            batch: dict[int, range] = {}
            for i in range(first, min(first + most_prompts, len(wanted))):
                rows = wanted[i][1][len(found[i]) :]
                if batch and len(rows) > room:
                    break
                batch[i], room = rows[:room], max(0, room - len(rows))
            prompts = [wanted[i][0].prompt.tokens for i in batch]
            streams = [[Stream(seed, *wanted[i][0].key, g) for g in batch[i]] for i in batch]
            groups = self.model.at(params).generate(prompts, streams, self.sampling)
            for i, group in zip(batch, groups, strict=True):
                found[i] += [Rollout(*sampled) for sampled in group]

        for i, (_, rows) in enumerate(wanted):
            while len(found[i]) < len(rows):
                self.budget.shrinking("sampling", next_batch, i)
        return found

    def _play(
        self, player: EpisodePlayer, params: Params, wanted: Sequence[tuple[RolloutRequest, range]]
    ) -> list[list[Rollout]]:
        episodes = [
            Wanted(request.prompt.example, (self.options.seed, *request.key), g)
            for request, rows in wanted
            for g in rows
        ]
        arguments = self.model.at(params), self.budget, self.sampling, episodes
        played = iter(self.budget.shrinking("sampling", player.play, *arguments))
        return [[next(played) for _ in rows] for _, rows in wanted]

    def scored_group(
        self, request: RolloutRequest, rows: Sequence[Rollout], scores: Scores, sampled_in_step: int
    ) -> ScoredGroup:
        lines = self.grader.lines(request, rows, scores)
        if request.step != VALIDATION:
            extras = {"lag": request.step - sampled_in_step} if self.options.lag else {}
            extras |= {"resampled": request.attempt} if self.options.resample_tied else {}
            lines = [line | extras for line in lines]
        return ScoredGroup(request, rows, lines)
