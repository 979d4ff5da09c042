"""Gradient sums over groups of scored completions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from applications.grpo.loss import token_losses, weigh
from applications.grpo.settings import GrpoSettings
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import Array, Host, Params
from mlxcluster.lm import LanguageModel, Predictor
from mlxcluster.lm.budget import Batching, Budget
from mlxcluster.lm.datum import Datum
from mlxcluster.lm.gradient import Gradient
from mlxcluster.rl.rollouts import Rollouts


@dataclass(frozen=True)
class GrpoObjective:
    """Where the model is split, every stage calls it, and only the first has any groups."""

    model: LanguageModel
    settings: GrpoSettings
    max_tokens: int
    # Under a KL term, the tensors of step 0. An adapter's add nothing to the base model's.
    reference: Params | None
    budget: Budget

    def gradient_sums(self, params: Params, batch: Sequence[Rollouts]) -> Sums:
        names = ["loss", "clipped"] + ["kl"] * bool(self.settings.kl_beta)
        names += ["capped"] * bool(self.settings.rollout_lag and self.settings.loss != "cispo")
        weight = sum(self._weigh(tokens)[1] for group in batch for tokens in group.trained)
        # Equal rewards teach nothing. Those tokens count, but need no backward pass.
        groups = [
            g for g in batch if g.completions and (self.settings.kl_beta or any(g.advantages))
        ]
        found = self.budget.shrinking("learning", self._differentiate, params, groups)
        return Sums(found.grads, dict.fromkeys(names, 0.0) | found.sums, float(weight))

    def _differentiate(self, params: Params, groups: Sequence[Rollouts]) -> Gradient:
        model, temperature, batching = self.model, self.settings.temperature, Batching()
        if groups:
            lengths = [[*map(len, group.completions)] for group in groups]
            longest_prompt = max(len(group.prompt) for group in groups)
            batching = self.budget.to_learn(longest_prompt, lengths)
        rows, model.recomputes, in_flight = batching
        if self.reference is not None:
            reference = model.at(self.reference)
            reference.ring.lead(partial(self._score, reference, groups, rows))
        data = [*map(self._weighted, _data(groups))]
        found = model.forward_backward(params, data, self._loss, temperature, rows, in_flight)
        for group, log_probs in zip(groups, _by_group(found.log_probs, groups), strict=True):
            group.old_log_probs = group.old_log_probs or log_probs
        return found

    def _score(self, reference: Predictor, groups: Sequence[Rollouts], rows: int) -> None:
        unscored = [group for group in groups if group.reference_log_probs is None]
        found = reference.log_probs(_data(unscored), self.settings.temperature, rows)
        for group, log_probs in zip(unscored, _by_group(found, unscored), strict=True):
            group.reference_log_probs = log_probs

    def _loss(self, log_probs: Array, extras: Params) -> Params:
        xp = self.model.xp
        terms = token_losses(xp, log_probs, extras, self.settings)
        return {name: xp.sum(term * extras["weight"]) for name, term in terms.items()}

    def _weighted(self, datum: Datum) -> Datum:
        """With each token's weight in the step, and its share of its completion."""
        weights = {"weight": self._weigh(datum.trained)[0], "share": 1 / datum.trained}
        return datum._replace(extras={**datum.extras, **weights})

    def _weigh(self, tokens: int) -> tuple[float, float]:
        return weigh(self.settings.loss, tokens, self.max_tokens)


def _data(groups: Sequence[Rollouts]) -> list[Datum]:
    return [datum for group in groups for datum in group.data()]


def _by_group(by_datum: Sequence[Host], groups: Sequence[Rollouts]) -> list[list[Host]]:
    remaining = iter(by_datum)
    return [[next(remaining) for _ in group.completions] for group in groups]
