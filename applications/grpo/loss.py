"""The GRPO objective (Shao et al., 2024), with TRL's conventions.

Completions of one prompt are each other's baseline, so there is no value model. The losses
differ in what a token weighs, which keeps each a sum over ranks, divided once:

    dapo     (Yu et al., 2025)    every token alike
    grpo                          every completion alike
    dr_grpo  (Liu et al., 2025)   every token alike, over a fixed length
    cispo    (MiniMax, 2025)      every token alike, with the ratio as a truncated weight

Unlike TRL, a masked completion also leaves the denominator under grpo and dr_grpo.
"""

from applications.grpo.settings import GrpoSettings
from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.lm.datum import at_tokens, sequence_sums

CISPO_CAP = 5.0  # As in ScaleRL (Khatri et al., 2025).


def weigh(loss: str, tokens: int, max_tokens: int) -> tuple[float, float]:
    """The weight of each of a completion's tokens, and what it adds to the denominator."""
    return {"grpo": (1 / tokens, 1), "dr_grpo": (1, max_tokens)}.get(loss, (1, tokens))


def token_losses(xp: Backend, log_probs: Array, extras: Params, settings: GrpoSettings) -> Params:
    """For each token: its `loss`, whether it was `clipped`, and with a reference its `kl`."""
    log_ratio = log_probs - extras.get("old_log_probs", xp.stop_gradient(log_probs))
    ratio = token_ratio = xp.exp(log_ratio)
    if settings.importance_sampling_level == "sequence":
        # GSPO (Zheng et al., 2025): the geometric mean of the completion's ratios.
        ratio = xp.exp(at_tokens(sequence_sums(log_ratio * extras["share"], extras), extras))
    if settings.loss == "cispo":
        terms = _cispo(xp, ratio, extras["advantage"], log_probs, settings.clip_high or CISPO_CAP)
    else:
        terms = _ppo(xp, ratio, extras["advantage"], settings)
    if "reference_log_probs" in extras:
        # Schulman's k3 estimator. The ratio corrects for sampling from the old policy, and
        # makes the gradient that of the KL itself.
        gap = extras["reference_log_probs"] - log_probs
        terms["kl"] = (xp.exp(gap) - gap - 1) * token_ratio
        terms["loss"] = terms["loss"] + settings.kl_beta * terms["kl"]
    return terms


def _ppo(xp: Backend, ratio: Array, advantage: Array, settings: GrpoSettings) -> Params:
    """The clipped surrogate.

    The clip stops a ratio only in the direction of its advantage, so one that is already large
    in a stale completion could outweigh the batch. With a lag, it is truncated as an importance
    weight (Ionides, 2008): such a token is `capped`, and pulls as if its ratio were the cap.
    """
    low, high = 1 - settings.clip, 1 + (settings.clip_high or settings.clip)
    gain, clipped_gain = ratio * advantage, xp.clip(ratio, low, high) * advantage
    terms = {
        "loss": -xp.minimum(gain, clipped_gain),
        "clipped": xp.astype(clipped_gain < gain, "float32"),
    }
    if settings.rollout_lag:
        scale = xp.stop_gradient(xp.clip(settings.importance_cap / ratio, 0, 1))
        terms["loss"], terms["capped"] = terms["loss"] * scale, xp.astype(scale < 1, "float32")
    return terms


def _cispo(xp: Backend, ratio: Array, advantage: Array, log_probs: Array, cap: float) -> Params:
    """REINFORCE under a truncated importance weight, so a clipped token keeps a gradient."""
    weight = xp.stop_gradient(xp.clip(ratio, 0, cap))
    return {
        "loss": -weight * advantage * log_probs,
        "clipped": xp.astype((ratio > cap) & (advantage > 0), "float32"),
    }
