"""A group of completions on its way through a step: requested, scored, and ready to learn from."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

from mlxcluster.arrays import Host
from mlxcluster.arrays.random import Key
from mlxcluster.inference.prefix_cache import common_prefix
from mlxcluster.lm.datum import Datum
from mlxcluster.lm.template import Message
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


class Episode(TypedDict):
    """What a rollout of several turns has besides its tokens. It travels as JSON."""

    prompt: list[Message]  # With the environment's text, so a group's may differ.
    prompt_tokens: list[int]
    loss_mask: list[bool]  # For each token after those, whether the model wrote it.
    messages: list[Message]  # Those after the prompt.
    rewards: dict[str, float | None]  # The environment's own, by its class.
    tool_failures: int
    ended: Literal["done", "iterations", "length"]


class Rollout(NamedTuple):
    tokens: list[int]  # Those after the prompt. One that ended keeps its end token.
    log_probs: list[float]  # Of those that the model wrote, if they were asked for.
    episode: Episode | None = None
    environment: Any = None  # The user's object, on the rank that played the episode.

    @property
    def written(self) -> int:
        return sum(self.episode["loss_mask"]) if self.episode else len(self.tokens)


@dataclass
class Rollouts:
    """The completions of one prompt that are to be trained on."""

    prompt: Sequence[int]
    completions: Sequence[Sequence[int]]
    advantages: Sequence[float]
    # Under the policy that sampled. On-policy, the first update fills them in, and its ratio is 1.
    old_log_probs: LogProbs | None = None
    reference_log_probs: LogProbs | None = None
    masks: Sequence[Sequence[bool]] | None = None  # Which tokens are trained, if not all.

    @property
    def trained(self) -> list[int]:
        """How many tokens of each completion are."""
        return [*map(sum, self.masks)] if self.masks else [*map(len, self.completions)]

    def data(self) -> list[Datum]:
        return [
            Datum.completing(
                self.prompt,
                completion,
                self.masks[g] if self.masks else None,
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
            self.masks and self.masks[cut],
        )


@dataclass(frozen=True)
class ScoredGroup:
    request: RolloutRequest
    rows: Sequence[Rollout]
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
        rows = [self.rows[g] for g in kept]
        found = Rollouts(
            self.request.prompt.tokens,
            [row.tokens for row in rows],
            [self.lines[g]["advantage"] for g in kept],
            [row.log_probs for row in rows] if is_stale else None,
        )
        if episodes := [row.episode for row in rows if row.episode]:
            # They share what their prompts have in common. The rest is an untrained opening.
            prompts = [episode["prompt_tokens"] for episode in episodes]
            shared = min(map(functools.partial(common_prefix, prompts[0]), prompts))
            found.prompt = prompts[0][:shared]
            found.completions = [p[shared:] + x.tokens for p, x in zip(prompts, rows, strict=True)]
            found.masks = [
                [False] * (len(episode["prompt_tokens"]) - shared) + episode["loss_mask"]
                for episode in episodes
            ]
        return found
