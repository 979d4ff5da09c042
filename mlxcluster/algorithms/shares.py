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
    """Each rank's examples of a step. All ranks get the same timings, and so agree."""

    def __init__(self, examples: int, ranks: int, *, least: int = 1) -> None:
        """Each rank keeps `least` examples, so that its speed is still measured."""
        self.counts = [len(part) for part in cut(range(examples), ranks)]
        self._least = least
        self._timings: deque[Sequence[float]] = deque(maxlen=STEPS_JUDGED)

    def of(self, rank: int) -> range:
        part = consecutive(self.counts)[rank]
        return range(part.start, part.stop)

    def observe(self, example_seconds: Sequence[float]) -> None:
        """The seconds that an example took on each rank, or 0 where that is not known."""
        if (
            not example_seconds
            or not all(example_seconds)
            or sum(self.counts) <= self._least * len(example_seconds)
        ):
            return
        self._timings.append(example_seconds)
        if len(self._timings) < STEPS_JUDGED:
            return
        usual = [statistics.median(each) for each in zip(*self._timings, strict=True)]
        counts = by_speed(sum(self.counts), usual, self._least)
        if _seconds(counts, usual) < (1 - LEAST_GAIN) * _seconds(self.counts, usual):
            self.counts = counts
            self._timings.clear()  # A step has a fixed cost too, so the old timings no longer hold.


def by_speed(examples: int, example_seconds: Sequence[float], least: int) -> list[int]:
    """Each further example goes to the rank that would be done with it first."""
    counts = [least] * len(example_seconds)
    ends = sorted(((least + 1) * example_s, rank) for rank, example_s in enumerate(example_seconds))
    for _ in range(examples - sum(counts)):
        end, rank = ends[0]
        counts[rank] += 1
        heapq.heapreplace(ends, (end + example_seconds[rank], rank))
    return counts


def cut(examples: range, parts: int) -> list[range]:
    return [examples[part] for part in split(len(examples), parts)]


def _seconds(counts: Sequence[int], example_seconds: Sequence[float]) -> float:
    return max(count * example_s for count, example_s in zip(counts, example_seconds, strict=True))
