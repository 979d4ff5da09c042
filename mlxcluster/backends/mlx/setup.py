"""Imports `mlx.core`, after the preparations that only count before that import."""

import ctypes
import logging
import os
import shutil
import sys

log = logging.getLogger(__name__)


def _preload_openblas() -> None:
    """MLX's Linux wheel bundles a reference BLAS, but uses one that is already loaded."""
    try:
        ctypes.CDLL("libopenblas.so.0", ctypes.RTLD_GLOBAL)
    except OSError:
        log.warning(
            "OpenBLAS was not found, so MLX multiplies matrices about 30 times slower. "
            "Install it (apt install libopenblas0-pthread), or pass --backend torch."
        )


# M5 Macs would otherwise round float32 products to TF32, and drift from the other ranks.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# Or macOS kills long GPU work while the display is on (ml-explore/mlx#3267).
os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
if sys.platform == "linux":
    # Idle threads spin for 2^16 cycles. For longer, they would take the core of MLX's own thread.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    _preload_openblas()
    if not shutil.which("g++"):  # On a CPU, mx.compile shells out to it.
        os.environ.setdefault("MLX_DISABLE_COMPILE", "1")

import mlx.core as mx  # noqa: E402
from mlx import nn  # noqa: E402

__all__ = ["mx", "nn"]
