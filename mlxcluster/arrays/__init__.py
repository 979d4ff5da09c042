"""The array protocol and its backends, each imported only when it is asked for."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any

import numpy as np

from mlxcluster.arrays.heap import keep_freed_memory
from mlxcluster.arrays.numpy_backend import NumpyArrays
from mlxcluster.arrays.protocol import Array, Arrays, Backend, Host, Params
from mlxcluster.errors import InputError

__all__ = [
    "DTYPES",
    "NUMPY",
    "Array",
    "Arrays",
    "Backend",
    "Host",
    "Params",
    "arrays_of",
    "attach",
    "choose_backend",
    "indices",
    "load_backend",
    "take_rows",
]

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
NUMPY: Arrays = NumpyArrays()

_MODULES = {"mlx": "mlxcluster.backends.mlx.arrays", "torch": "mlxcluster.backends.torch.arrays"}
_INSTALL = {
    "mlx": "pip install 'mlx[cpu]' mlx-lm" if sys.platform == "linux" else "pip install mlx-lm",
    "torch": "pip install torch",
}


def choose_backend(name: str = "auto") -> str:
    """Resolve "auto" and check that the framework is installed, without importing it."""
    if name == "auto":
        name = os.environ.get("MLXCLUSTER_BACKEND", "").strip().lower() or "auto"
        if name not in ("auto", *_MODULES):
            raise InputError(f"MLXCLUSTER_BACKEND is {name!r}. Set it to mlx, torch or auto.")
    preferred = ["mlx", "torch"] if sys.platform == "darwin" else ["torch", "mlx"]
    candidates = preferred if name == "auto" else [name]
    for candidate in candidates:
        if importlib.util.find_spec(candidate):
            return candidate
    missing = candidates[0]
    raise InputError(f"The {missing} backend is not installed. Run: {_INSTALL[missing]}")


@functools.cache
def load_backend(name: str = "auto", device: str = "auto") -> Backend:
    name = choose_backend(name)
    try:
        module = importlib.import_module(_MODULES[name])
    except ImportError as error:
        raise InputError(f"{name} does not import ({error}). Run: {_INSTALL[name]}") from error
    backend: Backend = module.create(device)
    if backend.device == "cpu":
        keep_freed_memory()
    return backend


@functools.cache
def attach(name: str, device: object = "auto") -> Arrays:
    """A backend for a program's own arrays, which leaves the framework's settings alone."""
    return importlib.import_module(_MODULES[name]).attach(str(device))


def arrays_of(x: Array) -> Arrays:
    """The backend that `x` belongs to. Python numbers count as NumPy's."""
    if isinstance(x, np.ndarray):
        return NUMPY
    if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
        return attach("torch", x.device)
    if "mlx.core" in sys.modules and isinstance(x, sys.modules["mlx.core"].array):
        return attach("mlx")
    return NUMPY


def indices(xp: Arrays, values: Any) -> Array:
    """As int32 on the device. An array that is there already stays as it is."""
    is_on_device = hasattr(values, "shape") and not isinstance(values, np.ndarray)
    return values if is_on_device else xp.asarray(np.asarray(values, np.int32))


def take_rows(xp: Arrays, x: Array, rows: Any) -> Array:
    """By numbers on the host. If they are all its rows in order, nothing is launched."""
    return x if np.array_equal(rows, np.arange(x.shape[0])) else xp.take(x, indices(xp, rows))
