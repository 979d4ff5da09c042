"""The GRPO objective (Shao et al., 2024), with TRL's conventions.

Completions of one prompt are each other's baseline, so there is no value model. The three
losses differ only in what a token weighs, which keeps each a sum over ranks, divided once:

    dapo     (Yu et al., 2025)    every token alike
    grpo                          every completion alike
    dr_grpo  (Liu et al., 2025)   every token alike, over a fixed length

Unlike TRL, a masked completion leaves the denominator under all three, not only under dapo.
"""

from mlxcluster.arrays import Array, Backend, Params


def weigh(loss: str, tokens: int, max_tokens: int) -> tuple[float, float]:
    """The weight of each of a completion's tokens, and what it adds to the denominator."""
    return {"dapo": (1, tokens), "grpo": (1 / tokens, 1), "dr_grpo": (1, max_tokens)}[loss]


def token_losses(
    xp: Backend,
    log_probs: Array,
    old_log_probs: Array,
    reference_log_probs: Array | None,
    advantage: Array,
    *,
    clip: tuple[float, float],
    kl_beta: float,
    cap: float | None = None,
) -> Params:
    """For each token: its `loss`, whether it was `clipped`, and with a reference its `kl`.

    The clip stops a ratio only in the direction of its advantage, so one that is already large
    in a stale completion could outweigh the batch. `cap` truncates it as an importance weight
    (Ionides, 2008): such a token is `capped`, and pulls as if its ratio were `cap`.
    """
    ratio = xp.exp(log_probs - old_log_probs)
    gain, clipped_gain = ratio * advantage, xp.clip(ratio, 1 - clip[0], 1 + clip[1]) * advantage
    terms = {
        "loss": -xp.minimum(gain, clipped_gain),
        "clipped": xp.astype(clipped_gain < gain, "float32"),
    }
    if cap is not None:
        scale = xp.stop_gradient(xp.clip(cap / ratio, 0, 1))
        terms["loss"], terms["capped"] = terms["loss"] * scale, xp.astype(scale < 1, "float32")
    if reference_log_probs is not None:
        # Schulman's k3 estimator. The ratio corrects for sampling from the old policy, and
        # makes the gradient that of the KL itself.
        gap = reference_log_probs - log_probs
        terms["kl"] = (xp.exp(gap) - gap - 1) * ratio
        terms["loss"] = terms["loss"] + kl_beta * terms["kl"]
    return terms
