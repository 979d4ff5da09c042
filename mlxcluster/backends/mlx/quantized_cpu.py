"""mlx-lm's quantized layers on a Linux CPU, where MLX's own product is up to 150 times slower.

Ours is an MLX extension. It is compiled at first use, like the kernel that it calls.
"""

import copy
import ctypes
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.backends.mlx.setup import mx, nn

# isort: split
from mlx_lm.models.switch_layers import QuantizedSwitchLinear

from mlxcluster.backends.cpu.kernels import NoKernels, open_kernels
from mlxcluster.backends.cpu.kernels.build import build_library
from mlxcluster.backends.mlx.patching import mix_in
from mlxcluster.lm.quantization import Format

log = logging.getLogger(__name__)

# From the rows, each row's expert, and the layer.
Product = Callable[[Array, Array, Any], Array]


def use_kernels(library: Any, dtype: Any) -> None:
    """In all its quantized layers whose format the kernels read."""
    mixins = {
        nn.QuantizedLinear: _Linear,
        nn.QuantizedEmbedding: _Embedding,
        QuantizedSwitchLinear: _Experts,
    }
    for layer in library.modules():
        if type(layer) in mixins and format_of(layer).is_supported and _load_product():
            mix_in(layer, mixins[type(layer)])
            layer._dtype = dtype


def format_of(layer: Any) -> Format:
    return Format(layer.group_size, layer.bits, layer.mode)


class OnKernels(nn.Module):  # type: ignore[misc]
    """Its scales and biases stay in the dtype that they came in."""

    def _multiply(self, x: Array, experts_n: Array | None = None) -> Array:
        product: Any = _load_product()
        x_ni = x.reshape(-1, x.shape[-1]).astype(mx.float32)
        y_no = product(x_ni, self.scales if experts_n is None else experts_n, self)
        return y_no.astype(x.dtype).reshape(*x.shape[:-1], y_no.shape[1])


class _Linear(OnKernels):
    def __call__(self, x: Array) -> Array:
        return self._multiply(x) + self.bias if "bias" in self else self._multiply(x)


class _Embedding(OnKernels):
    def __call__(self, tokens: Array) -> Array:
        scaling = [self[name][tokens] for name in ("scales", "biases") if name in self]
        if self.mode == "affine":  # The rows would be rounded to the scales' dtype.
            scaling = [x.astype(mx.float32) for x in scaling]
        format = format_of(self)._asdict()
        return mx.dequantize(self.weight[tokens], *scaling, **format).astype(self._dtype)

    def as_linear(self, x: Array) -> Array:
        return self._multiply(x)


class _Experts(OnKernels):
    def __call__(self, x: Array, indices: Array, sorted_indices: bool = False) -> Array:
        """As `mx.gather_qmm`, where each matrix of `x` has one row."""
        leading = mx.broadcast_shapes(x.shape[:-2], indices.shape)
        experts = mx.broadcast_to(mx.stop_gradient(indices).astype(mx.uint32), leading)
        y = self._multiply(mx.broadcast_to(x, (*leading, 1, x.shape[-1])), experts.flatten())
        return y + self.bias[experts][..., None, :] if "bias" in self else y


@functools.cache
def _load_product() -> Product | None:
    try:
        return _open_product()
    except NoKernels as error:
        log.warning(
            f"Quantized weights are very slow on this CPU without its kernels. {error} They need "
            "g++ too. Or pass --backend torch."
        )
        return None


def _open_product() -> Product:
    kernel, offset = open_kernels().library.multiply_quantized, _offset_of_array()
    package = Path(mx.__file__).parent
    flags = ["-O1", "-std=c++20", f"-I{package / 'include'}", f"-DFOR_MLX={mx.__version__}"]
    source = Path(__file__).with_name("quantized_product.cpp")
    linked = [f"-L{package / 'lib'}", "-lmlx", "-lstdc++", "-Wl,--no-undefined"]
    function = build_library([source], flags, linked).product
    function.argtypes = 3 * [ctypes.c_void_p] + 2 * [ctypes.c_int64]
    function.restype = ctypes.c_bool

    def product(x_ni: Array, experts_n: Array, layer: Any) -> Array:
        arrays = x_ni, experts_n, layer.weight, layer.scales, layer.get("biases", layer.scales)
        given = (ctypes.c_void_p * len(arrays))(*(id(x) + offset for x in arrays))
        y_no = copy.copy(x_ni)
        if not function(id(y_no) + offset, given, kernel, layer.group_size, layer.bits):
            raise ValueError(f"a layer's weights are not in {format_of(layer)}")
        return y_no

    return product


def _offset_of_array() -> int:
    """Where a Python array holds its C++ one: a shared pointer, which is equal in a copy alone."""
    first, other = mx.zeros(1), mx.zeros(1)
    arrays, size = (first, copy.copy(first), other), 2 * ctypes.sizeof(ctypes.c_void_p)
    offset = ctypes.c_int32.from_address(id(first) + object.__basicsize__).value
    if 0 < offset <= mx.array.__basicsize__ - size:
        held = [ctypes.string_at(id(x) + offset, size) for x in arrays]
        if held[0] == held[1] != held[2]:
            return offset
    raise NoKernels(f"They do not know the arrays of MLX {mx.__version__}. Please report this.")
