"""Gradient sums over groups of scored completions, a micro-batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from applications.grpo.loss import token_losses, weigh
from applications.grpo.memory import Memory
from applications.grpo.settings import GrpoSettings
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Array, Params
from mlxcluster.lm import LanguageModel
from mlxcluster.lm.backward import Gradient
from mlxcluster.lm.datum import Datum
from mlxcluster.rl.rollouts import Rollouts


@dataclass(frozen=True)
class GrpoObjective:
    model: LanguageModel
    settings: GrpoSettings
    max_tokens: int
    reference: Params | None
    memory: Memory

    def gradient_sums(self, params: Params, batch: Sequence[Rollouts]) -> Sums:
        names = ["loss", "clipped"] + ["kl"] * bool(self.reference)
        names += ["capped"] * bool(self.settings.rollout_lag)
        zeros = {name: self.model.xp.zeros(x.shape) for name, x in params.items()}
        weight = sum(self._weigh(len(c))[1] for group in batch for c in group.completions)
        sums = Sums(zeros, dict.fromkeys(names, 0.0), float(weight))
        for group in batch:
            # Equal rewards teach nothing. Those tokens count, but need no backward pass.
            if group.completions and (self.reference or any(group.advantages)):
                found = self.memory.shrinking("learning", self._differentiate, params, group)
                sums = sums.plus(Sums(found.grads, found.sums, 0.0))
                self.model.xp.eval(sums.grads)
        return sums

    def _differentiate(self, params: Params, group: Rollouts) -> Gradient:
        model, temperature = self.model, self.settings.temperature
        micro_batch = self.memory.to_learn(len(group.prompt), [len(c) for c in group.completions])
        if self.reference and group.reference_log_probs is None:
            reference = model.at(self.reference)
            group.reference_log_probs = reference.log_probs(group.data(), temperature, micro_batch)
        found = model.forward_backward(params, group.data(), self._loss, temperature, micro_batch)
        group.old_log_probs = group.old_log_probs or found.log_probs
        return found

    def _loss(self, log_probs: Array, data: Sequence[Datum]) -> Params:
        xp, settings, lengths = self.model.xp, self.settings, [datum.trained for datum in data]

        def joined(name: str) -> Array | None:
            rows = [datum.extras[name] for datum in data]
            return None if rows[0] is None else xp.asarray(np.concatenate(rows))

        old_log_probs = joined("old_log_probs")
        terms = token_losses(
            xp,
            log_probs,
            xp.stop_gradient(log_probs) if old_log_probs is None else old_log_probs,
            joined("reference_log_probs"),
            xp.asarray(np.repeat([datum.extras["advantage"] for datum in data], lengths)),
            clip=(settings.clip, settings.clip_high or settings.clip),
            kl_beta=settings.kl_beta,
            cap=settings.importance_cap if settings.rollout_lag else None,
        )
        weights = xp.asarray(np.repeat([self._weigh(length)[0] for length in lengths], lengths))
        return {name: xp.sum(term * weights) for name, term in terms.items()}

    def _weigh(self, tokens: int) -> tuple[float, float]:
        return weigh(self.settings.loss, tokens, self.max_tokens)
