"""The loss of one pair, with TRL's conventions. An answer's `log_ratio` is the log-probability of
its tokens under the policy, less that under the reference.

    sigmoid  (Rafailov et al., 2023)  -log sigmoid(beta * (chosen's log_ratio - rejected's))
    ipo      (Azar et al., 2023)      (the same difference of means per token - 1 / (2 * beta)) ** 2
    orpo     (Hong et al., 2024)      cross-entropy - beta * log sigmoid(log of the odds ratio)

ORPO has no reference. Its odds are those of an answer's mean token. As in its authors' code, its
cross-entropy is the mean over a step's chosen tokens, with those of the prompts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mlxcluster.arrays import Array, Arrays, Params
from mlxcluster.lm.chat import all_trained
from mlxcluster.lm.datum import Datum, sequence_sums
from mlxcluster.training.pairs import Pair

METRICS = ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward")
# A margin within this is rounding, as at step 0, and counts as half right.
TIE = 1e-4


@dataclass(frozen=True)
class PairLoss:
    """A `Loss` for a micro-batch that is one pair, as `against` or `with_prompt` gives it."""

    xp: Arrays
    kind: str
    beta: float

    def __call__(self, log_probs: Array, extras: Params) -> Params:
        xp, beta = self.xp, self.beta
        log_ratios = (log_probs - extras.get("reference", 0)) * extras["is_answer"]
        sums = sequence_sums(log_ratios, extras)[:2]
        means = sums / sequence_sums(extras["is_answer"], extras)[:2]
        rewards = beta * (means if self.kind == "orpo" else sums)
        margin = rewards[0] - rewards[1]
        if self.kind == "sigmoid":
            loss = -self._log_sigmoid(margin)
        elif self.kind == "ipo":
            loss = (means[0] - means[1] - 1 / (2 * beta)) ** 2
        else:
            log_odds_ratio = self._log_odds(means[0]) - self._log_odds(means[1])
            cross_entropy = -xp.sum(log_probs * extras["weight"])
            loss = cross_entropy - beta * self._log_sigmoid(log_odds_ratio)
        accuracy = (xp.astype(margin > TIE, "float32") + xp.astype(margin >= -TIE, "float32")) / 2
        return dict(zip(METRICS, (loss, accuracy, margin, rewards[0], rewards[1]), strict=True))

    def _log_sigmoid(self, x: Array) -> Array:
        return -self.xp.logsumexp(self.xp.concat([self.xp.zeros([1]), -x.reshape(1)]))

    def _log_odds(self, log_prob: Array) -> Array:
        """Finite even for an answer that is certain."""
        return log_prob - self.xp.log(-self.xp.expm1(self.xp.clip(log_prob, -math.inf, -1e-7)))


def against(pair: Pair, reference: Sequence[float]) -> list[Datum]:
    """`reference` has its mean log-probability of each answer's tokens."""
    return [
        datum._replace(extras={"is_answer": 1, "reference": mean})
        for datum, mean in zip(pair.data, reference, strict=True)
    ]


def with_prompt(pair: Pair, mean_tokens: float) -> list[Datum]:
    """For ORPO, where a step's chosen sequences predict `mean_tokens` tokens each.

    The prompt is trained, so it is no shared prefix.
    """
    chosen = {"is_answer": pair.chosen.loss_mask[1:], "weight": 1 / mean_tokens}
    return [
        all_trained(pair.chosen.tokens)._replace(extras=chosen),
        pair.rejected._replace(shared_prefix=0, extras={"is_answer": 1, "weight": 0}),
    ]
