"""Backends by name, where "-as-gpu" after it means a GPU's code.

That runs on this machine's GPU, or without one on the CPU, as with MLXCLUSTER_AS_GPU=1.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from mlxcluster.arrays import load_backend
from tests.support import BACKENDS, needs_mlx
from tests.support.matrices import ALL_FAULTS

AS_GPU = [pytest.param("mlx-as-gpu", marks=needs_mlx), "torch-as-gpu"]
# Told without loading a framework.
MAY_HAVE_GPU = sys.platform == "darwin" or bool(shutil.which("nvidia-smi"))
SKIPS_FUSING = sys.platform == "linux" and not ALL_FAULTS
on_gpu_paths = pytest.mark.parametrize("xp", AS_GPU, indirect=True)
on_all_paths = pytest.mark.parametrize("xp", [*BACKENDS, *AS_GPU], indirect=True)

_NO_FUSE, _ENABLED = 2, 3
_modes = [_ENABLED]


@functools.cache
def has_gpu(backend):
    if not (MAY_HAVE_GPU and importlib.util.find_spec(backend)):
        return False
    side = importlib.import_module(f"mlxcluster.backends.{backend}.arrays")
    if backend == "mlx":
        return side.mx.metal.is_available()
    return side.torch.cuda.is_available() or side.has_mps()


def backend_named(name):
    backend = name.removesuffix("-as-gpu")
    if name == backend or not has_gpu(backend):
        return on_the_cpu(name)
    load_backend(backend, "cpu")  # Its first call would move MLX back there.
    return importlib.import_module(f"mlxcluster.backends.{backend}.arrays").create("gpu")


def leave_the_gpu():
    """MLX's device is the whole process's, and the next test may expect the CPU."""
    if mx := sys.modules.get("mlx.core"):
        mx.set_default_device(mx.cpu)


@functools.cache
def on_the_cpu(name):
    usual = load_backend(name.removesuffix("-as-gpu"), "cpu")
    if name == usual.name:
        return usual
    with mock.patch.dict(os.environ, MLXCLUSTER_AS_GPU="1"):
        xp = importlib.import_module(f"mlxcluster.backends.{usual.name}.arrays").attach("cpu")
    if xp.compile and sys.platform == "linux":
        xp.compile = _compile_unfused
    return xp


def _compile_unfused(f):
    import mlx.core as mx

    return without_fusing()(mx.compile(f))


@contextlib.contextmanager
def without_fusing():
    """MLX traces and replays as ever. But a fused kernel takes g++ a second, so none is made.

    Only MLX's C++ has that mode.
    """
    import mlx.core as mx

    library = ctypes.CDLL(str(Path(mx.__file__).parent / "lib/libmlx.so"))
    set_mode = library._ZN3mlx4core16set_compile_modeENS0_11CompileModeE
    _modes.append(_NO_FUSE)
    set_mode(_NO_FUSE)
    try:
        yield
    finally:
        _modes.pop()
        set_mode(_modes[-1])
