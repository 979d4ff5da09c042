"""LoRA on mlx-lm's layers.

A layer is adapted in place, by giving it a subclass. Its path and its weights' names stay.
"""

import functools
from collections.abc import Mapping
from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.backends.mlx.setup import mx, nn
from mlxcluster.lm.backend import LoraGate


class LoraLayers:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        """`modules` are the model's, by their paths in transformers."""
        self._modules = modules
        self.gate = LoraGate()
        self.linears = {  # Quantized weights are packed into 32-bit words.
            path: (layer.weight.shape[1] * 32 // getattr(layer, "bits", 32), layer.weight.shape[0])
            for path, layer in modules.items()
            if isinstance(layer, nn.Linear | nn.QuantizedLinear)
        }

    def set(self, path: str, down_ri: Array, up_or: Array) -> None:
        layer = self._modules[path]
        if not isinstance(layer, _LoraLinear):
            layer.__class__ = _subclass(_LoraLinear, layer.__class__)
            layer._gate = self.gate
        layer._lora = down_ri.T, up_or.T  # The underscore keeps them out of the parameters.


def factors(layer: Any) -> tuple[Array, Array] | None:
    """A linear layer's LoRA, if it has one, as (in, rank) and (rank, out)."""
    return layer.get("_lora")


class _LoraLinear(nn.Module):  # type: ignore[misc]
    def __call__(self, x: Array) -> Array:
        down_ir, up_ro = self["_lora"]
        return mx.addmm(super().__call__(x), self._gate(x @ down_ir), up_ro)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})
