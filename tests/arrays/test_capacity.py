import itertools
import time
from types import SimpleNamespace

import pytest

from mlxcluster.arrays import NUMPY, capacity, load_backend
from mlxcluster.arrays.hardware import Cpu, DeviceMemory, device_use, hardware_of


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


@pytest.mark.parametrize(
    ("held", "limit", "is_unified", "available", "free"),
    [
        pytest.param(1, 11, True, 4, 4, id="a Mac with other programs open"),
        pytest.param(1, 11, True, 14, 10, id="an idle Mac"),
        pytest.param(12, 11, True, 2, 0, id="a Mac past its working set"),
        pytest.param(1, 24, False, 4, 23, id="a card with more memory than its host"),
    ],
)
def test_unified_memory_is_free_only_if_the_system_has_it(
    monkeypatch, held, limit, is_unified, available, free
):
    memory = DeviceMemory(held, limit, is_unified)
    monkeypatch.setattr(Cpu, "memory", lambda _: memory)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available))
    assert capacity.free_bytes(NUMPY) == free
    assert capacity.memory_bytes(NUMPY) == held + free


def test_what_a_process_holds_counts_as_its_memory_but_not_as_free(xp):
    xp.eval(held := xp.zeros([1 << 24]) + 1)
    assert 0 < capacity.free_bytes(xp) <= capacity.memory_bytes(xp) - 4 * held.shape[0] / 2


def test_the_peak_covers_an_array_that_is_gone_by_now(xp):
    hardware = hardware_of(xp.device)
    xp.eval(xp.zeros([1 << 24]) + 1)
    assert hardware.peak_bytes() >= 4 << 24 and hardware.product()


def test_only_a_gpu_reports_its_use(xp):
    xp.eval(held := xp.zeros([1 << 20]) + 1)
    found = device_use(xp.device).get("device_memory_bytes", 0)
    assert found == 0 if xp.device == "cpu" else found >= 4 * held.shape[0]


def test_mlx_counts_its_arrays_on_any_device_as_on_its_gpu():
    pytest.importorskip("mlx")
    xp, hardware = load_backend("mlx", "cpu"), hardware_of("gpu")
    xp.eval(held := xp.zeros([1 << 20]) + 1)
    assert hardware.peak_bytes() >= device_use("gpu")["device_memory_bytes"] >= held.nbytes
