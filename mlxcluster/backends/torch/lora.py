"""LoRA on transformers' layers.

A layer is adapted in place, by wrapping its `forward`. Its path and its weights' names stay.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from mlxcluster.arrays import Array
from mlxcluster.lm.backend import LoraGate


class LoraLayers:
    def __init__(self, modules: Mapping[str, Any]) -> None:
        """`modules` are the model's, by their paths."""
        self._modules = modules
        self.gate = LoraGate()
        self.linears: dict[str, Any] = {}
        for path, layer in modules.items():
            if isinstance(layer, torch.nn.Linear):
                self.linears[path] = layer.in_features, layer.out_features
            elif isinstance(layer, Conv1D):
                self.linears[path] = layer.nx, layer.nf

    def set(self, path: str, down_ri: Array, up_or: Array) -> None:
        layer = self._modules[path]
        if not hasattr(layer, "lora"):
            layer.forward = functools.partial(_lora_linear, layer, layer.forward, self.gate)
        layer.lora = down_ri.T, up_or.T


def factors(layer: Any) -> tuple[Array, Array] | None:
    """A linear layer's LoRA, if it has one, as (in, rank) and (rank, out)."""
    return getattr(layer, "lora", None)


def _lora_linear(layer: Any, base: Callable[[Array], Array], gate: LoraGate, x: Array) -> Array:
    """On rows, so that the product is added in place to a tensor that is no view."""
    down_ir, up_ro = layer.lora
    x_ni = x.reshape(-1, x.shape[-1])
    y_no = base(x_ni).addmm_(gate(x_ni.mm(down_ir)), up_ro)
    return y_no.view(*x.shape[:-1], up_ro.shape[1])
