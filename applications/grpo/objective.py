"""Gradient sums over groups of scored completions, a micro-batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from applications.grpo.loss import token_losses, weigh
from applications.grpo.settings import GrpoSettings
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Array, Params
from mlxcluster.lm import LanguageModel
from mlxcluster.lm.decoder import Tokens
from mlxcluster.lm.model import Loss


@dataclass
class Rollouts:
    """The completions of one prompt that are to be trained on."""

    prompt: Tokens
    completions: Sequence[Tokens]
    advantages: Sequence[float]
    # By micro-batch, and filled in by the first update. Its policy is the one that sampled,
    # so its own log-probabilities are the old ones, and its ratio is exactly 1.
    old_log_probs: list[Array] | None = None
    reference_log_probs: list[Array] | None = None


@dataclass(frozen=True)
class GrpoObjective:
    model: LanguageModel
    settings: GrpoSettings
    max_tokens: int
    reference: Params | None

    def gradient_sums(self, params: Params, batch: Sequence[Rollouts]) -> Sums:
        xp = self.model.xp
        grads = {name: xp.zeros(x.shape) for name, x in params.items()}
        scalars = dict.fromkeys(["loss", "clipped", *(["kl"] if self.reference else [])], 0.0)
        weight = 0.0
        for group in batch:
            weight += sum(self._weigh(completion)[1] for completion in group.completions)
            # Equal rewards teach nothing. Those tokens count, but need no backward pass.
            if group.completions and (self.reference or any(group.advantages)):
                group_grads, totals = self._differentiate(params, group)
                grads = {name: grad + group_grads[name] for name, grad in grads.items()}
                xp.eval(grads)
                scalars = {
                    name: x + sum(float(t[name]) for t in totals) for name, x in scalars.items()
                }
        return Sums(grads, scalars, weight)

    def _differentiate(self, params: Params, group: Rollouts) -> tuple[Params, list[Params]]:
        size, temperature = self.settings.micro_batch, self.settings.temperature
        rows = [slice(i, i + size) for i in range(0, len(group.completions), size)]
        batches = [group.completions[part] for part in rows]
        if self.reference and group.reference_log_probs is None:
            group.reference_log_probs = self.model.log_probs(
                self.reference, group.prompt, batches, temperature
            )
        losses = [(batches[i], self._loss(group, i, part)) for i, part in enumerate(rows)]
        grads, extras = self.model.gradient(params, group.prompt, losses, temperature)
        group.old_log_probs = group.old_log_probs or [found["log_probs"] for found in extras]
        return grads, extras

    def _loss(self, group: Rollouts, index: int, rows: slice) -> Loss:
        xp, completions = self.model.xp, group.completions[rows]

        def per_token(values: Sequence[float]) -> Array:
            return xp.asarray(np.repeat(values, [len(c) for c in completions]))

        def loss(log_probs: Array) -> tuple[Array, Params]:
            terms = token_losses(
                xp,
                log_probs,
                group.old_log_probs[index] if group.old_log_probs else xp.stop_gradient(log_probs),
                group.reference_log_probs[index] if group.reference_log_probs else None,
                per_token(group.advantages[rows]),
                clip=self.settings.clip,
                kl_beta=self.settings.kl_beta,
            )
            weights = per_token([self._weigh(completion)[0] for completion in completions])
            totals = {name: xp.sum(term * weights) for name, term in terms.items()}
            return totals["loss"], totals | {"log_probs": log_probs}

        return loss

    def _weigh(self, completion: Tokens) -> tuple[float, float]:
        return weigh(self.settings.loss, len(completion), self.max_tokens)
