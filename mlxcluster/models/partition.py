"""Cutting a chain of layers into a consecutive stretch for each node."""

import functools
import math
from collections.abc import Callable


def partition(nodes: int, layers: int, cost: Callable[[int, range], float]) -> list[range] | None:
    """The cut whose costliest stretch costs least, with a layer or more for every node.

    `cost(node, stretch)` is infinite where it does not fit. Gives None if no cut does.
    """

    @functools.cache
    def best(node: int, start: int) -> tuple[float, float, tuple[range, ...]]:
        """The highest cost and the sum of the squares, which settles ties evenly."""
        if node == nodes:
            return (0.0, 0.0, ()) if start == layers else (math.inf, math.inf, ())
        options = [(math.inf, math.inf, tuple[range, ...]())]
        for stop in range(start + 1, layers + 1):
            worst, squares, rest = best(node + 1, stop)
            if worst < math.inf:
                mine = cost(node, stretch := range(start, stop))
                options.append((max(mine, worst), mine * mine + squares, (stretch, *rest)))
        return min(options, key=lambda option: option[:2])

    worst, _, stretches = best(0, 0)
    return list(stretches) if worst < math.inf else None
