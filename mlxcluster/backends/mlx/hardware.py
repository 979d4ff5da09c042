"""MLX's GPU: Metal on a Mac, or else CUDA."""

from typing import Any

from mlxcluster.arrays.hardware import DeviceMemory, Hardware
from mlxcluster.backends.mlx.setup import mx


def inventory() -> dict[str, Any]:
    """For the queue's `Resources`."""
    return {"version": mx.__version__, "metal": mx.metal.is_available()}


def gpu(device: str) -> Hardware:
    return _Gpu()


def working_set_bytes() -> int | None:
    """How much of a Mac's memory Metal may take."""
    return mx.device_info().get("max_recommended_working_set_size")


class _Gpu:
    def product(self) -> str:
        return mx.device_info()["device_name"]

    def memory(self) -> DeviceMemory:
        held = mx.get_active_memory() + mx.get_cache_memory()
        if limit := working_set_bytes():
            return DeviceMemory(held, limit, True)
        return DeviceMemory(held, held + mx.device_info()["free_memory"], False)

    def peak_bytes(self) -> int:
        return mx.get_peak_memory()

    def use(self) -> dict[str, float]:
        return {"device_memory_bytes": mx.get_active_memory()}
