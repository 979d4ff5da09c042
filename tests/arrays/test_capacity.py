import itertools
import time

from mlxcluster.arrays import capacity


class Interrupted:
    """A backend that loses its core for 50 ms in every second product."""

    def __init__(self, xp):
        self._xp, self._pauses = xp, itertools.cycle([0, 0.05])
        self.asarray = xp.asarray

    def to_host(self, x):
        time.sleep(next(self._pauses))
        return self._xp.to_host(x)


def test_the_sustained_rate_counts_the_turns_of_other_programs(xp):
    two_products_a_pause = 2 * (2 * 32**3) / 0.05
    assert 0 < capacity.sustained_flops(Interrupted(xp), 32) <= two_products_a_pause
