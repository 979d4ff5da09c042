"""Quantized models in mlx-lm's own layers. Its loader reads the files, in any format it knows."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.backends.mlx.setup import mx, nn

# isort: split
from mlx.utils import tree_flatten
from mlx_lm import utils

from mlxcluster.arrays.streamed import LazyTensor
from mlxcluster.errors import InputError
from mlxcluster.lm.quantized_tensors import QuantizedTensor
from mlxcluster.lm.weight_mapping import Tensors

_WITH_A_PACKED_WEIGHT = ("scales", "biases", "global_scale")


def parts_of(native: str, layer: Any) -> list[str]:
    """The layer's tensors that stand for one of the unquantized model's."""
    path, _, leaf = native.rpartition(".")
    if leaf != "weight" or "scales" not in layer:
        return [native]
    return [native, *(f"{path}.{x}" for x in _WITH_A_PACKED_WEIGHT if x in layer)]


def quantize_layers(library: Any, weights: Mapping[str, QuantizedTensor]) -> None:
    """Replace the layers of these weights by quantized ones, whose values are never evaluated."""
    formats = {name.removesuffix(".weight"): x.format._asdict() for name, x in weights.items()}
    nn.quantize(library, class_predicate=lambda path, _: formats.get(path, False))
    library.eval()


class QuantizedFiles:
    def __init__(self, folder: Path, config: dict[str, Any], xp: Backend) -> None:
        self._open = functools.partial(utils.load_model, folder, lazy=True, model_config=config)
        self._xp = xp
        # Its weights are never evaluated, so they are never read.
        self.model, _ = self._open()
        self._modules = dict(self.model.named_modules())
        self._unread: Params = {}
        self._last_stack: tuple[str, Host] | None = None

    def parts(self, native: str) -> list[str]:
        return parts_of(native, self._modules.get(native.rpartition(".")[0], {}))

    def take(self, native: str) -> Params:
        """Its parts, of which nothing is kept here, since an array holds what it has read."""
        if native not in self._unread:
            self._unread = dict(tree_flatten(self._open()[0].parameters()))
        return {part: self._unread.pop(part) for part in self.parts(native)}

    def unpacked(self) -> Tensors:
        """The unquantized model's tensors, in float32."""
        stored: dict[str, Array] = dict(tree_flatten(self.model.parameters()))
        extras = {part for native in stored for part in self.parts(native)[1:]}
        tensors = {}
        for native in (native for native in stored if native not in extras):
            shape = stored[native].shape
            if len(self.parts(native)) > 1:
                bits = self._modules[native.removesuffix(".weight")].bits
                shape = (*shape[:-1], shape[-1] * 32 // bits)
            tensors[native] = LazyTensor(shape, "float32", functools.partial(self._read, native))
        return tensors

    def _read(self, native: str) -> Host:
        if self._last_stack and self._last_stack[0] == native:
            return self._last_stack[1]
        tensor = self._xp.to_host(self._dequantized(native))
        # Experts are asked for one by one.
        self._last_stack = (native, tensor) if tensor.ndim == 3 else None
        return tensor

    def _dequantized(self, native: str) -> Array:
        parts = {name.rpartition(".")[2]: x for name, x in self.take(native).items()}
        if "global_scale" in parts or any(
            x.dtype == mx.uint8 for leaf, x in parts.items() if leaf != "scales"
        ):
            raise InputError(f"{native} cannot be dequantized. Use an unquantized model.")
        if len(parts) == 1:
            return parts.popitem()[1].astype(mx.float32)
        layer = self._modules[native.removesuffix(".weight")]
        weight, *scaling = parts.values()
        if layer.mode == "affine":  # The product would be rounded to the scales' dtype.
            scaling = [x.astype(mx.float32) for x in scaling]
        form = {"group_size": layer.group_size, "bits": layer.bits, "mode": layer.mode}
        return mx.dequantize(weight, *scaling, **form, dtype=mx.float32)
