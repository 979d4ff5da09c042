import itertools
import time

from mlxcluster.arrays import capacity


class Interrupted:
    """A backend that loses its core for so many seconds in each product."""

    def __init__(self, xp, pauses):
        self._xp, self._pauses = xp, pauses
        self.asarray = xp.asarray

    def to_host(self, x):
        time.sleep(next(self._pauses))
        return self._xp.to_host(x)


def test_the_sustained_rate_counts_the_turns_of_other_programs(xp):
    two_products_a_pause = 2 * (2 * 32**3) / 0.05
    busy = Interrupted(xp, itertools.cycle([0, 0.05]))
    assert 0 < capacity.sustained_flops(busy, 32) <= two_products_a_pause


def test_one_stall_does_not_end_the_timing(xp):
    pauses = iter([0, 0, 0.3, *30 * [0.01]])
    capacity.sustained_flops(Interrupted(xp, pauses), 32)
    assert len(list(pauses)) < 30
