"""`python -m mlxcluster.jobs.probe FRAMEWORK` imports one, and prints what it finds."""

import importlib
import json
import os
import sys
from typing import Any


def facts(name: str) -> dict[str, Any]:
    module = importlib.import_module("mlx.core" if name == "mlx" else name)
    found: dict[str, Any] = {"version": str(module.__version__)}
    if name == "mlx":
        found["metal"] = module.metal.is_available()
    if name == "torch":
        cuda = module.cuda
        count = cuda.device_count() if cuda.is_available() else 0
        devices = map(cuda.get_device_properties, range(count))
        found["mps"] = importlib.import_module("mlxcluster.backends.torch.arrays").has_mps()
        found["cuda"] = [{"name": x.name, "memory_bytes": x.total_memory} for x in devices]
    return found


if __name__ == "__main__":
    print(f"\n{json.dumps(facts(sys.argv[1]))}", flush=True)
    os._exit(0)  # Unloading torch takes half a second.
