"""Sampling completions and rewarding them, on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from applications.grpo.loss import advantages
from applications.grpo.memory import Memory
from applications.grpo.objective import Rollouts
from applications.grpo.settings import GrpoSettings
from evaluation.rewards import Completion, Reward, total
from mlxcluster.arrays import Params
from mlxcluster.arrays.random import Key, Stream
from mlxcluster.lm import LanguageModel, Sampling, Tokenizer
from mlxcluster.lm.sampling import Sampled
from mlxcluster.training.application import Record
from mlxcluster.training.prompts import Prompt

VALIDATION = 0  # In place of a step.
Scores = list[list[float | None]]  # By reward and row.


class Order(NamedTuple):
    """A group to be sampled. Its noise depends on this alone."""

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


@dataclass(frozen=True)
class Outcome:
    order: Order
    rows: Sequence[Sampled]
    lines: list[Record]  # For the run folder.

    @property
    def is_tied(self) -> bool:
        return not any(line["advantage"] for line in self.lines)

    def rollouts(self, mask_truncated: bool) -> Rollouts:
        kept = [g for g, x in enumerate(self.lines) if not (mask_truncated and x["truncated"])]
        is_stale = self.lines[0].get("lag")
        return Rollouts(
            self.order.prompt.tokens,
            [self.rows[g].tokens for g in kept],
            [self.lines[g]["advantage"] for g in kept],
            [self.rows[g].log_probs for g in kept] if is_stale else None,
        )


class Roller:
    def __init__(
        self,
        settings: GrpoSettings,
        tokenizer: Tokenizer,
        max_tokens: int,
        rewards: Sequence[Reward],
        model: LanguageModel,
        memory: Memory,
    ) -> None:
        self._settings, self._tokenizer, self.max_tokens = settings, tokenizer, max_tokens
        self._rewards, self._model, self._memory = rewards, model, memory
        self._sampling = Sampling(
            max_tokens,
            tokenizer.end_tokens,
            settings.temperature,
            settings.top_p,
            scored=settings.rollout_lag > 0,
        )

    def sample(self, params: Params, wanted: Sequence[tuple[Order, range]]) -> list[list[Sampled]]:
        """Many groups at once, so that a decoding step reads the weights for all of them."""
        found: list[list[Sampled]] = [[] for _ in wanted]
        longest = max((len(order.prompt.tokens) for order, _ in wanted), default=0)
        total_rows = sum(len(rows) for _, rows in wanted)

        def next_batch(first: int) -> None:
            most_prompts, room = self._memory.to_sample(longest, self.max_tokens, total_rows)
            batch: dict[int, range] = {}
            for i in range(first, min(first + most_prompts, len(wanted))):
                rows = wanted[i][1][len(found[i]) :]
                if batch and len(rows) > room:
                    break
                batch[i], room = rows[:room], max(0, room - len(rows))
            prompts = [wanted[i][0].prompt.tokens for i in batch]
            seed = self._settings.seed
            streams = [[Stream(seed, *wanted[i][0].key, g) for g in batch[i]] for i in batch]
            groups = self._model.sample(params, prompts, streams, self._sampling)
            for i, group in zip(batch, groups, strict=True):
                found[i] += group

        for i, (_, rows) in enumerate(wanted):
            while len(found[i]) < len(rows):
                self._memory.shrinking("sampling", next_batch, i)
        return found

    def score(self, order: Order, rows: Sequence[Sampled]) -> Scores:
        completions = self._completions(order, rows)
        return [reward.score(order.prompt.example, completions) for reward in self._at(order.step)]

    def outcome(
        self,
        order: Order,
        rows: Sequence[Sampled],
        scores: Scores,
        sampled_in_step: int,
    ) -> Outcome:
        rewards = self._at(order.step)
        lines: list[Record] = [
            {
                "prompt": order.prompt.example.prompt,
                "completion": completion.text,
                "reward": total(rewards, own),
                "rewards": {reward.name: x for reward, x in zip(rewards, own, strict=True)},
                "tokens": len(completion.tokens),
                "truncated": completion.truncated,
            }
            for completion, *own in zip(self._completions(order, rows), *scores, strict=True)
        ]
        if order.step != VALIDATION:
            extras = {"lag": order.step - sampled_in_step} if self._settings.rollout_lag else {}
            extras |= {"resampled": order.attempt} if self._settings.resample_tied else {}
            for g, advantage in enumerate(advantages([line["reward"] for line in lines])):
                lines[g] |= {"advantage": advantage, **extras}
        return Outcome(order, rows, lines)

    def _at(self, step: int) -> list[Reward]:
        """Validation takes those of every stage, so that all its results can be compared."""
        return [reward for reward in self._rewards if step == VALIDATION or step in reward.steps]

    def _completions(self, order: Order, rows: Sequence[Sampled]) -> list[Completion]:
        return [Completion.of(row.tokens, order.prompt, self._tokenizer) for row in rows]
