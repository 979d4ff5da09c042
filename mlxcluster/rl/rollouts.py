"""A group of completions on its way through a step: requested, scored, and ready to learn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlxcluster.arrays import Host
from mlxcluster.arrays.random import Key
from mlxcluster.inference.generate import Sampled
from mlxcluster.lm.datum import Datum
from mlxcluster.rl.advantages import is_tied
from mlxcluster.training.application import Record
from mlxcluster.training.prompts import Prompt

VALIDATION = 0  # In place of a step.
# For each token of each completion.
LogProbs = Sequence[Sequence[float]] | Sequence[Host]


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    seed: int
    lag: int  # How many steps ahead to sample.
    resample_tied: int  # How often to sample a group again while its rewards are all equal.
    scale_rewards: str  # As in `advantages`.
    mask_truncated: bool
    balance: bool  # Whether to measure the ranks' throughput, or take them for equal.
    learns_from_ties: bool  # Whether a group without advantages has a gradient, as under a KL term.


class RolloutRequest(NamedTuple):
    """A group to be sampled. Its random numbers depend on these fields alone, not on the rank."""

    step: int
    position: int
    prompt: Prompt
    rows: int
    attempt: int = 0

    @property
    def key(self) -> Key:
        if self.step == VALIDATION:  # The same noise every time, so only the policy differs.
            return "validation", self.position
        return "train", self.step, self.position, *["again"] * self.attempt


@dataclass
class Rollouts:
    """The completions of one prompt that are to be trained on."""

    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]
    advantages: Sequence[float]
    # Under the policy that sampled. On-policy, the first update fills them in, and its ratio is 1.
    old_log_probs: LogProbs | None = None
    reference_log_probs: LogProbs | None = None

    def data(self) -> list[Datum]:
        return [
            Datum.completing(
                self.prompt,
                completion,
                advantage=self.advantages[g],
                old_log_probs=self.old_log_probs and self.old_log_probs[g],
                reference_log_probs=self.reference_log_probs and self.reference_log_probs[g],
            )
            for g, completion in enumerate(self.completions)
        ]

    def part(self, rows: range) -> "Rollouts":
        cut = slice(rows.start, rows.stop)
        return Rollouts(
            self.prompt,
            self.completions[cut],
            self.advantages[cut],
            self.old_log_probs and self.old_log_probs[cut],
            self.reference_log_probs and self.reference_log_probs[cut],
        )


@dataclass(frozen=True)
class ScoredGroup:
    request: RolloutRequest
    rows: Sequence[Sampled]
    lines: list[Record]  # One for each row, as the run folder keeps it.

    @property
    def rewards(self) -> list[float | None]:
        return [line["reward"] for line in self.lines]

    @property
    def is_tied(self) -> bool:
        return is_tied(self.rewards)

    def rollouts(self, mask_truncated: bool) -> Rollouts:
        kept = [g for g, x in enumerate(self.lines) if not (mask_truncated and x["truncated"])]
        is_stale = self.lines[0].get("lag")
        return Rollouts(
            self.request.prompt.tokens,
            [self.rows[g].tokens for g in kept],
            [self.lines[g]["advantage"] for g in kept],
            [self.rows[g].log_probs for g in kept] if is_stale else None,
        )
