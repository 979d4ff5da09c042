"""Group-relative advantages (Shao et al., 2024): a prompt's completions are their own baseline."""

import statistics
from collections.abc import Sequence
from typing import TypeAlias

STD_EPSILON = 1e-4

Rewards: TypeAlias = Sequence[float | None]  # None where no reward applies.


def advantages(groups: Sequence[Rewards], scale: str = "group") -> list[list[float]]:
    """Each reward less its group's mean, or 0 where there is none.

    That is divided by the standard deviation of the `group`, of the whole `batch` (Lite PPO, Liu
    et al., 2025), or by `none` (Dr. GRPO).
    """
    scored = [[reward for reward in group if reward is not None] for group in groups]
    batch = [reward for group in scored for reward in group]
    divisor = _spread(batch) if scale == "batch" else 1.0
    found = []
    for group, own in zip(groups, scored, strict=True):
        if is_tied(group):
            found.append([0.0] * len(group))
            continue
        mean, spread = statistics.fmean(own), _spread(own) if scale == "group" else divisor
        found.append([0.0 if reward is None else (reward - mean) / spread for reward in group])
    return found


def is_tied(rewards: Rewards) -> bool:
    return len(set(rewards) - {None}) < 2


def _spread(rewards: Sequence[float]) -> float:
    return (statistics.stdev(rewards) if len(rewards) > 1 else 0.0) + STD_EPSILON
