"""Dividing a batch among ranks, so that they finish together."""

import heapq
import statistics
from collections import deque
from collections.abc import Sequence

from mlxcluster.collectives.schedules import consecutive, split

# Timings are noisy, and new shapes cost a compilation, so shares move only for a clear gain.
LEAST_GAIN = 0.1
STEPS_JUDGED = 3


class Shares:
    """Every rank is told the same timings, and so comes to the same shares."""

    def __init__(self, examples: int, ranks: int, *, least: int = 1) -> None:
        """Each rank keeps `least` examples, or nobody would learn that it has become faster."""
        self.counts = [len(part) for part in cut(range(examples), ranks)]
        self._least = least
        self._paces: deque[Sequence[float]] = deque(maxlen=STEPS_JUDGED)

    def of(self, rank: int) -> range:
        part = consecutive(self.counts)[rank]
        return range(part.start, part.stop)

    def observe(self, paces: Sequence[float]) -> None:
        """The seconds that an example took on each rank, or 0 where that is not known."""
        if not paces or not all(paces) or sum(self.counts) <= self._least * len(paces):
            return
        self._paces.append(paces)
        if len(self._paces) < STEPS_JUDGED:
            return
        usual = [statistics.median(each) for each in zip(*self._paces, strict=True)]
        counts = by_pace(sum(self.counts), usual, self._least)
        if _seconds(counts, usual) < (1 - LEAST_GAIN) * _seconds(self.counts, usual):
            self.counts = counts
            self._paces.clear()  # A step has a fixed cost too, so the paces now change.


def by_pace(examples: int, paces: Sequence[float], least: int) -> list[int]:
    """Each further example goes to the rank that would be done with it first."""
    counts = [least] * len(paces)
    ends = sorted(((least + 1) * pace, rank) for rank, pace in enumerate(paces))
    for _ in range(examples - sum(counts)):
        end, rank = ends[0]
        counts[rank] += 1
        heapq.heapreplace(ends, (end + paces[rank], rank))
    return counts


def cut(examples: range, parts: int) -> list[range]:
    return [examples[part] for part in split(len(examples), parts)]


def _seconds(counts: Sequence[int], paces: Sequence[float]) -> float:
    return max(count * pace for count, pace in zip(counts, paces, strict=True))
