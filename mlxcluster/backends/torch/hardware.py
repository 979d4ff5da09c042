"""torch's GPUs: CUDA, and MPS on a Mac."""

import contextlib
import functools
from typing import Any

import torch

from mlxcluster.arrays.hardware import DeviceMemory, Hardware


def inventory() -> dict[str, Any]:
    """For the queue's `Resources`."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    cuda = [{"name": card.name, "memory_bytes": card.total_memory} for card in cards]
    return {"version": str(torch.__version__), "mps": has_mps(), "cuda": cuda}


@functools.cache
def has_mps() -> bool:
    """A virtual Mac reports MPS, but cannot allocate on it."""
    try:
        return torch.backends.mps.is_available() and bool(torch.ones(1, device="mps"))
    except RuntimeError:
        return False


def gpu(device: str) -> Hardware:
    return _Cuda(device) if device.startswith("cuda") else _Mps()


class _Cuda:
    def __init__(self, device: str) -> None:
        self._device = device

    def product(self) -> str:
        return torch.cuda.get_device_name(self._device)

    def memory(self) -> DeviceMemory:
        held = torch.cuda.memory_reserved(self._device)
        free, total = torch.cuda.mem_get_info(self._device)
        # On a Jetson, CUDA counts the page cache as taken.
        if torch.cuda.get_device_properties(self._device).is_integrated:
            return DeviceMemory(held, total, True)
        return DeviceMemory(held, held + free, False)

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)

    def use(self) -> dict[str, float]:
        use: dict[str, float] = {"device_memory_bytes": torch.cuda.memory_allocated(self._device)}
        with contextlib.suppress(Exception):  # It needs NVML, whose bindings have their own errors.
            use["device_busy"] = torch.cuda.utilization(self._device) / 100
        return use


class _Mps:
    def product(self) -> str:
        return "Apple GPU"

    def memory(self) -> DeviceMemory:
        held = torch.mps.driver_allocated_memory()
        return DeviceMemory(held, torch.mps.recommended_max_memory(), True)

    def peak_bytes(self) -> int:
        """MPS keeps no peak, but it does keep what was freed."""
        return torch.mps.driver_allocated_memory()

    def use(self) -> dict[str, float]:
        return {"device_memory_bytes": torch.mps.current_allocated_memory()}
