"""Kernels in C for Linux CPUs, on float32 arrays in host memory. All callers can do without them.

Decoding is bound by reading the weights and by the cost of each small operation. So weights that
were saved as bfloat16 are read as that, and a layer is one call. The sums are those of float32.
"""

from mlxcluster.backends.cpu.kernels.build import NoKernels
from mlxcluster.backends.cpu.kernels.dense import Dense, Panels, QuantizedMatrix, fits_bfloat16
from mlxcluster.backends.cpu.kernels.library import Kernels
from mlxcluster.backends.cpu.kernels.loading import load_kernels, open_kernels

__all__ = [
    "Dense",
    "Kernels",
    "NoKernels",
    "Panels",
    "QuantizedMatrix",
    "fits_bfloat16",
    "load_kernels",
    "open_kernels",
]
