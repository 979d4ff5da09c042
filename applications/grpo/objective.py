"""Gradient sums over groups of scored completions, a micro-batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from applications.grpo.loss import token_losses, weigh
from applications.grpo.memory import Memory
from applications.grpo.settings import GrpoSettings
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Array, Host, Params
from mlxcluster.lm import LanguageModel
from mlxcluster.lm.decoder import Tokens
from mlxcluster.lm.model import Loss
from mlxcluster.rl.rollouts import LogProbs, Rollouts


@dataclass(frozen=True)
class GrpoObjective:
    model: LanguageModel
    settings: GrpoSettings
    max_tokens: int
    reference: Params | None
    memory: Memory

    def gradient_sums(self, params: Params, batch: Sequence[Rollouts]) -> Sums:
        xp = self.model.xp
        grads = {name: xp.zeros(x.shape) for name, x in params.items()}
        names = ["loss", "clipped"] + ["kl"] * bool(self.reference)
        scalars = dict.fromkeys(names + ["capped"] * bool(self.settings.rollout_lag), 0.0)
        weight = 0.0
        for group in batch:
            weight += sum(self._weigh(completion)[1] for completion in group.completions)
            # Equal rewards teach nothing. Those tokens count, but need no backward pass.
            if group.completions and (self.reference or any(group.advantages)):
                found, totals = self.memory.shrinking(
                    "learning", self._differentiate, params, group
                )
                grads = {name: grad + found[name] for name, grad in grads.items()}
                xp.eval(grads)
                scalars = {
                    name: x + sum(float(t[name]) for t in totals) for name, x in scalars.items()
                }
        return Sums(grads, scalars, weight)

    def _differentiate(self, params: Params, group: Rollouts) -> tuple[Params, list[Params]]:
        lengths, temperature = [len(c) for c in group.completions], self.settings.temperature
        size, rows = self.memory.to_learn(len(group.prompt), lengths), range(len(lengths))
        cuts = [rows[i : i + size] for i in rows[::size]]

        def by_completion(by_batch: Sequence[Array]) -> list[Host]:
            joined = np.concatenate([self.model.xp.to_host(x) for x in by_batch])
            return np.split(joined, np.cumsum(lengths)[:-1])

        if self.reference and group.reference_log_probs is None:
            batches = [group.part(cut).completions for cut in cuts]
            found = self.model.log_probs(self.reference, group.prompt, batches, temperature)
            group.reference_log_probs = by_completion(found)
        losses = [(part.completions, self._loss(part)) for part in map(group.part, cuts)]
        grads, extras = self.model.gradient(params, group.prompt, losses, temperature)
        group.old_log_probs = group.old_log_probs or by_completion([x["log_probs"] for x in extras])
        return grads, extras

    def _loss(self, part: Rollouts) -> Loss:
        xp, settings = self.model.xp, self.settings

        def per_token(values: Sequence[float]) -> Array:
            return xp.asarray(np.repeat(values, [len(c) for c in part.completions]))

        def joined(log_probs: LogProbs) -> Array:
            return xp.asarray(np.concatenate([np.asarray(row) for row in log_probs]))

        def loss(log_probs: Array) -> tuple[Array, Params]:
            terms = token_losses(
                xp,
                log_probs,
                joined(part.old_log_probs) if part.old_log_probs else xp.stop_gradient(log_probs),
                joined(part.reference_log_probs) if part.reference_log_probs else None,
                per_token(part.advantages),
                clip=(settings.clip, settings.clip_high or settings.clip),
                kl_beta=settings.kl_beta,
                cap=settings.importance_cap if settings.rollout_lag else None,
            )
            weights = per_token([self._weigh(completion)[0] for completion in part.completions])
            totals = {name: xp.sum(term * weights) for name, term in terms.items()}
            return totals["loss"], totals | {"log_probs": log_probs}

        return loss

    def _weigh(self, completion: Tokens) -> tuple[float, float]:
        return weigh(self.settings.loss, len(completion), self.max_tokens)
