"""The run's rewards, as the rollout worker calls them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from applications.grpo.settings import GrpoSettings
from evaluation.episodes import episode_record
from evaluation.reward_context import RewardContext, TrainerState
from evaluation.rewards import Completion, Reward, total
from mlxcluster.lm import Tokenizer
from mlxcluster.rl.rollouts import VALIDATION, Rollout, RolloutRequest
from mlxcluster.rl.worker import Scores
from mlxcluster.training.application import Record


@dataclass(frozen=True)
class RewardGrader:
    rewards: Sequence[Reward]
    tokenizer: Tokenizer
    settings: GrpoSettings
    examples: int

    def score(self, request: RolloutRequest, rows: Sequence[Rollout]) -> Scores:
        example, completions = request.prompt.example, self._completions(request, rows)
        context = RewardContext(len(rows), self._state_at(request.step))
        found = {x.name: x.score(example, completions, context) for x in self._at(request.step)}
        return [
            {"rewards": {name: scores[g] for name, scores in found.items()}, **logged}
            for g, logged in enumerate(context.logged())
        ]

    def lines(
        self, request: RolloutRequest, rows: Sequence[Rollout], scores: Scores
    ) -> list[Record]:
        rewards, completions = self._at(request.step), self._completions(request, rows)
        return [
            {
                "prompt": request.prompt.example.prompt,
                "completion": completion.text,
                "reward": total(rewards, [own["rewards"][reward.name] for reward in rewards]),
                **own,
                "tokens": row.written,
                "truncated": completion.truncated,
            }
            | episode_record(row.episode)
            for row, completion, own in zip(rows, completions, scores, strict=True)
        ]

    def _at(self, step: int) -> list[Reward]:
        """Validation uses every reward, whatever its steps, so that its results are comparable."""
        return [reward for reward in self.rewards if step == VALIDATION or step in reward.steps]

    def _state_at(self, step: int) -> TrainerState:
        """Validation always sees the run's end, for the same reason."""
        settings, updates = self.settings, self.settings.updates_per_batch
        steps_per_epoch = self.examples / settings.prompts_per_step
        steps = settings.steps or math.ceil((settings.epochs or 1) * steps_per_epoch)
        done = steps if step == VALIDATION else step - 1
        epochs = math.ceil(settings.epochs or (settings.steps or 1) / steps_per_epoch)
        return TrainerState(done * updates, steps * updates, done / steps_per_epoch, epochs)

    def _completions(self, request: RolloutRequest, rows: Sequence[Rollout]) -> list[Completion]:
        return [Completion.of_rollout(row, request.prompt, self.tokenizer) for row in rows]
