"""The layer partition, for training and serving: a consecutive run of units for each rank.

A unit is whatever cannot be cut: a layer, or several. This is the linear partition problem, solved
exactly by dynamic programming with O(ranks * units^2) calls of the cost function.
"""

import math
from collections.abc import Callable
from typing import NamedTuple


class _Cut(NamedTuple):
    worst: float
    squares: float  # The sum of the squared costs, which breaks ties in favour of even parts.
    parts: tuple[range, ...]


def partition(
    ranks: int, units: int, cost: Callable[[int, range], float], *, least: int = 1
) -> list[range] | None:
    """The cut whose costliest part costs least, with at least `least` units for every rank.

    `cost(rank, part)` is infinite where the part does not fit. Returns None if no cut does.
    """
    # By first unit: the best cut of the remaining units over the ranks after the current one.
    best = {units: _Cut(0.0, 0.0, ())}
    for rank in reversed(range(ranks)):
        later, best = best, {}
        for start in range(units + 1 if rank else 1):
            cuts = []
            for stop, rest in sorted(later.items()):
                part = range(start, stop)
                own = cost(rank, part) if stop - start >= least else math.inf
                if own < math.inf:
                    parts = (part, *rest.parts)
                    cuts.append(_Cut(max(own, rest.worst), own * own + rest.squares, parts))
            if cuts:
                best[start] = min(cuts, key=lambda cut: (cut.worst, cut.squares))
    return list(best[0].parts) if best else None
