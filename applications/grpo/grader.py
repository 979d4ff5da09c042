"""The run's rewards, as the rollout worker calls them."""

from collections.abc import Sequence
from dataclasses import dataclass

from evaluation.rewards import Completion, Reward, total
from mlxcluster.inference.generate import Sampled
from mlxcluster.lm import Tokenizer
from mlxcluster.rl.rollouts import VALIDATION, RolloutRequest
from mlxcluster.rl.worker import Scores
from mlxcluster.training.application import Record


@dataclass(frozen=True)
class RewardGrader:
    rewards: Sequence[Reward]
    tokenizer: Tokenizer

    def score(self, request: RolloutRequest, rows: Sequence[Sampled]) -> Scores:
        example, completions = request.prompt.example, self._completions(request, rows)
        return [reward.score(example, completions) for reward in self._at(request.step)]

    def lines(
        self, request: RolloutRequest, rows: Sequence[Sampled], scores: Scores
    ) -> list[Record]:
        rewards = self._at(request.step)
        return [
            {
                "prompt": request.prompt.example.prompt,
                "completion": completion.text,
                "reward": total(rewards, own),
                "rewards": {reward.name: x for reward, x in zip(rewards, own, strict=True)},
                "tokens": len(completion.tokens),
                "truncated": completion.truncated,
            }
            for completion, *own in zip(self._completions(request, rows), *scores, strict=True)
        ]

    def _at(self, step: int) -> list[Reward]:
        """Validation uses every reward, whatever its steps, so that its results are comparable."""
        return [reward for reward in self.rewards if step == VALIDATION or step in reward.steps]

    def _completions(self, request: RolloutRequest, rows: Sequence[Sampled]) -> list[Completion]:
        return [Completion.of(row.tokens, request.prompt, self.tokenizer) for row in rows]
