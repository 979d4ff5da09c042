"""Means, their confidence intervals, and paired tests. A missing value is None, never 0.

scipy is imported on use, because it is slow to load and `--help` needs none of it.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Interval = tuple[float, float]


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def is_binary(values: Sequence[float]) -> bool:
    return all(isinstance(value, bool) for value in values)


def interval(values: Iterable[float | None], confidence: float = 0.95) -> Interval | None:
    """The mean's confidence interval: Wilson's for booleans, and otherwise Student's t."""
    from scipy import stats

    present = [value for value in values if value is not None]
    if present and is_binary(present):
        low, high = stats.binomtest(sum(present), len(present)).proportion_ci(confidence, "wilson")
        return float(low), float(high)
    if len(present) < 2:
        return None
    error = statistics.stdev(present) / math.sqrt(len(present))
    reach = float(stats.t.ppf((1 + confidence) / 2, len(present) - 1)) * error
    return statistics.fmean(present) - reach, statistics.fmean(present) + reach


@dataclass(frozen=True)
class Paired:
    pairs: int
    baseline: float
    candidate: float
    difference: float
    interval: Interval | None
    p_value: float


def paired_test(
    baseline: Sequence[float], candidate: Sequence[float], *, two_sided: bool, alpha: float
) -> Paired:
    """Whether the candidate is higher: McNemar's exact test for booleans, or else Student's."""
    from scipy import stats

    alternative = "two-sided" if two_sided else "greater"
    changes = [float(c) - float(b) for b, c in zip(baseline, candidate, strict=True)]
    if len(changes) < 2 or not any(changes):
        p_value = 1.0
    elif is_binary([*baseline, *candidate]) or statistics.stdev(changes) < 1e-12:
        # With zero variance t is infinite, so use the sign test.
        gains, losses = sum(c > 0 for c in changes), sum(c < 0 for c in changes)
        p_value = stats.binomtest(gains, gains + losses, alternative=alternative).pvalue
    else:
        p_value = stats.ttest_1samp(changes, 0.0, alternative=alternative).pvalue
    before, after, difference = map(statistics.fmean, (baseline, candidate, changes))
    spread = interval(changes, 1 - alpha)
    return Paired(len(changes), before, after, difference, spread, float(p_value))


def holm(p_values: Sequence[float]) -> list[float]:
    """p-values adjusted to control the family-wise error rate (Holm, 1979)."""
    adjusted, highest = [0.0] * len(p_values), 0.0
    for place, i in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[i] = highest = max(highest, min(1.0, p_values[i] * (len(p_values) - place)))
    return adjusted


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples hold a correct one (Chen et al., 2021)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)
