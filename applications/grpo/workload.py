"""GRPO on one rank: sample groups, reward them, and learn from them.

Every rank samples with the weights that it trains, so there is no rollout server, and
nothing but gradients travels.
"""

import logging
from collections.abc import Iterator, Sequence

from applications.grpo.loss import advantages
from applications.grpo.objective import GrpoObjective, Rollouts
from applications.grpo.settings import GrpoSettings
from applications.inputs import Inputs, TextWorkload
from evaluation.intervals import mean
from evaluation.rewards import Completion, Reward, total
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Backend, Params
from mlxcluster.arrays.random import Key, Stream
from mlxcluster.lm import Sampling
from mlxcluster.training.application import Record
from mlxcluster.training.prompts import Prompt
from mlxcluster.training.sampler import Draw

log = logging.getLogger(__name__)

# Sampling keeps no activations, so it takes this many times a micro-batch's rows at once.
SAMPLING_ROWS_PER_MICRO_BATCH = 4
WARN_AFTER_TIED_STEPS = 3


class GrpoWorkload(TextWorkload):
    def __init__(
        self,
        inputs: Inputs[GrpoSettings],
        rewards: Sequence[Reward],
        xp: Backend,
        dtype: str,
    ) -> None:
        super().__init__(inputs, xp, dtype)
        self._rewards = rewards
        self._settings = settings = inputs.settings
        self._sampling = Sampling(
            inputs.max_tokens, inputs.tokenizer.end_tokens, settings.temperature, settings.top_p
        )
        reference = dict(self._initial) if settings.kl_beta else None
        self._objective = GrpoObjective(self._model, settings, inputs.max_tokens, reference)
        self._tied_steps = 0

    def collect(
        self, params: Params, step: int, draws: Sequence[Draw]
    ) -> tuple[list[Rollouts], list[list[Record]]]:
        prompts = [self._inputs.train[draw.example] for draw in draws]
        keys: list[Key] = [("train", step, draw.position) for draw in draws]
        batch, records = [], []
        for prompt, completions in self._sample(params, prompts, keys, self._settings.group_size):
            lines = self._reward(prompt, completions)
            for line, advantage in zip(
                lines, advantages([x["reward"] for x in lines]), strict=True
            ):
                line["advantage"] = advantage
            masked = self._settings.mask_truncated
            rows = [g for g, c in enumerate(completions) if not (masked and c.truncated)]
            tokens = [completions[g].tokens for g in rows]
            batch.append(Rollouts(prompt.tokens, tokens, [lines[g]["advantage"] for g in rows]))
            records.append(lines)
        return batch, records

    def gradient_sums(self, params: Params, batch: list[Rollouts]) -> Sums:
        return self._objective.gradient_sums(params, batch)

    def validate(self, params: Params, examples: Sequence[int]) -> list[list[Record]]:
        """One completion each, with the same noise every time, so only the policy differs."""
        prompts = [self._inputs.held_out[i] for i in examples]
        sampled = self._sample(params, prompts, [("validation", i) for i in examples], 1)
        return [self._reward(prompt, completions) for prompt, completions in sampled]

    def measure(self, records: Sequence[Sequence[Record]], *, validation: bool) -> Record:
        lines = [line for group in records for line in group]
        metrics = {
            "reward": mean(line["reward"] for line in lines),
            "completion_tokens": mean(line["tokens"] for line in lines),
            "truncated": mean(line["truncated"] for line in lines),
        }
        for name in lines[0]["rewards"]:
            metrics[f"reward_{name}"] = mean(line["rewards"][name] for line in lines)
        if validation:
            return {f"val_{name}": value for name, value in metrics.items()}
        metrics["tied_groups"] = mean(not any(x["advantage"] for x in group) for group in records)
        self._warn_if_stuck(metrics)
        return metrics

    def _sample(
        self, params: Params, prompts: Sequence[Prompt], keys: Sequence[Key], group_size: int
    ) -> Iterator[tuple[Prompt, list[Completion]]]:
        tokenizer, sampling = self._inputs.tokenizer, self._sampling
        seed, micro_batch = self._settings.seed, self._settings.micro_batch
        at_once = max(
            1, min(micro_batch, SAMPLING_ROWS_PER_MICRO_BATCH * micro_batch // group_size)
        )
        for start in range(0, len(prompts), at_once):
            some, their_keys = prompts[start : start + at_once], keys[start : start + at_once]
            streams = [[Stream(seed, *key, g) for g in range(group_size)] for key in their_keys]
            groups = self._model.at(params).sample([p.tokens for p in some], streams, sampling)
            for prompt, group in zip(some, groups, strict=True):
                ends = sampling.end_tokens
                yield prompt, [Completion(c, tokenizer.decode(c), c[-1] not in ends) for c in group]

    def _reward(self, prompt: Prompt, completions: Sequence[Completion]) -> list[Record]:
        rewards = self._rewards
        by_reward = [reward.score(prompt.example, completions) for reward in rewards]
        return [
            {
                "prompt": prompt.example.prompt,
                "completion": completion.text,
                "reward": total(rewards, scores),
                "rewards": {reward.name: x for reward, x in zip(rewards, scores, strict=True)},
                "tokens": len(completion.tokens),
                "truncated": completion.truncated,
            }
            for completion, *scores in zip(completions, *by_reward, strict=True)
        ]

    def _warn_if_stuck(self, metrics: Record) -> None:
        self._tied_steps = self._tied_steps + 1 if metrics["tied_groups"] == 1 else 0
        if self._tied_steps == WARN_AFTER_TIED_STEPS:
            advice = "Try a larger --group-size, a higher --temperature or a finer reward."
            if metrics["truncated"] == 1:
                advice = "Every completion is cut off: raise --max-tokens."
            log.warning(
                f"For {WARN_AFTER_TIED_STEPS} steps, all rewards within each group were equal, "
                f"so nothing is being learned. {advice}"
            )
