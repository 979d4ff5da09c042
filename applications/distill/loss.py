"""The reverse KL from the student to the teacher, on the tokens that the student sampled.

This is GKD (Agarwal et al., 2024) fully on-policy, with the estimator of Lu and Thinking Machines
Lab (2025): a token's advantage is how much likelier the teacher finds it, in nats. In expectation
that gives the gradient of the KL over the whole vocabulary at each position. It needs only one
number a token from the teacher, which is why that can live on other nodes.

It is the loss of TRL's IWOPDTrainer with iw_opd_gamma=0.
"""

from mlxcluster.arrays import Array, Backend, Params


def reverse_kl(xp: Backend, log_probs: Array, extras: Params) -> Params:
    """The surrogate `loss`. Its value says nothing of progress, which the KL shows."""
    advantages = extras["teacher_log_probs"] - xp.stop_gradient(log_probs)
    return {"loss": -xp.sum(advantages * log_probs)}
