"""Group-relative advantages (Shao et al., 2024): a prompt's completions are their own baseline."""

import statistics
from collections.abc import Sequence

STD_EPSILON = 1e-4


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Standard scores within a group. A completion that no reward applies to gets 0."""
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(scored), statistics.stdev(scored) + STD_EPSILON
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]
