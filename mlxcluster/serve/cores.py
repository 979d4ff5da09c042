"""Dividing a machine's CPU among the ranks that serve on it."""

import os
from collections.abc import Callable

from mlxcluster.cluster.launch.spec import THREAD_VARIABLES, usable_cores
from mlxcluster.serve.plan import Plan

# Idle threads of torch and of OpenBLAS would spin for milliseconds, on the cores that the next rank
# of the ring needs just then. These make it a fifth of one, and count only at a process's start.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "10000", "OPENBLAS_THREAD_TIMEOUT": "19"}


class Cores:
    """A rank's thread count, which starts as an equal part of the cores of `local_ranks` ranks.

    It grows by the parts of ranks that are lost or idle. While only one batch is in flight, it also
    grows by those of the other stages, which are waiting then.
    """

    def __init__(self, local_ranks: int) -> None:
        given = os.environ.get(THREAD_VARIABLES[0], "")
        self._now = int(given) if given.isdecimal() else 0  # 0 leaves it to the framework.
        self._all = max(self._now, min(self._now * local_ranks, usable_cores()))
        self._alone = self._in_company = self._now

    def divide(self, plan: Plan, rank: int, use_threads: Callable[[int], None]) -> None:
        self._use_threads = use_threads
        neighbours = plan.neighbours(rank)
        in_turn = neighbours.intersection(plan.ring_of(rank))
        self._alone = max(1, self._all * len(in_turn) // len(neighbours))
        self._in_company = max(1, self._all // len(neighbours))

    def take(self, *, alone: bool) -> None:
        count = self._alone if alone else self._in_company
        if self._now and count != self._now:
            self._use_threads(count)
            self._now = count
