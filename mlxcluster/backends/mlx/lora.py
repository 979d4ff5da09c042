"""LoRA on mlx-lm's linear layers and routed experts."""

import functools
from collections.abc import Mapping
from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.backends.mlx.setup import mx, nn

# isort: split
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from mlxcluster.backends.mlx.patching import mix_in
from mlxcluster.lm.adapter_formats import experts_modules
from mlxcluster.lm.lora_layers import LoraLayers


class MlxLoraLayers(LoraLayers):
    def __init__(self, modules: Mapping[str, Any], model_type: str) -> None:
        """`modules` are the model's, by their canonical paths."""
        super().__init__()
        self._modules = dict(modules)
        ours, theirs = experts_modules(model_type)
        for path, layer in modules.items():
            if isinstance(layer, nn.Linear | nn.QuantizedLinear):
                outputs, words = layer.weight.shape  # Quantized weights are packed into 32 bits.
                self.linears[path] = words * 32 // getattr(layer, "bits", 32), outputs
            elif isinstance(layer, SwitchGLU | SwitchMLP) and path.endswith(theirs):
                self._add_experts(path.removesuffix(theirs) + ours, layer)

    def set(self, path: str, down: Array, up: Array) -> None:
        layer = self._modules[path]
        mix_in(layer, _LoraExperts if path in self.experts else _LoraLinear)
        layer._gate = self.gate
        name = path.rpartition(".")[2] if path in self.experts else "lora"
        # The underscore keeps them out of the parameters.
        layer[f"_{name}"] = down.swapaxes(-1, -2), up.swapaxes(-1, -2)

    def _merge(self, path: str, *, merged: bool) -> None:
        layer = self._modules[path]
        layer.pop("_merged", None)
        if merged and "_lora" in layer and type(layer).__bases__[-1] is nn.Linear:
            layer["_merged"] = mx.addmm(layer.weight, *(x.T for x in layer["_lora"][::-1]))

    def _add_experts(self, path: str, layer: Any) -> None:
        is_gated = isinstance(layer, SwitchGLU)
        last = layer.down_proj if is_gated else layer.fc2
        count, inner, width = last.num_experts, last.input_dims, last.output_dims
        first = ("gate_up_proj", width, 2 * inner) if is_gated else ("up_proj", width, inner)
        for name, inputs, outputs in (first, ("down_proj", inner, width)):
            self.experts[f"{path}.{name}"] = count, inputs, outputs
            self._modules[f"{path}.{name}"] = layer


def factors(layer: Any) -> tuple[Array, Array] | None:
    """A linear layer's LoRA, if it has one, as (in, rank) and (rank, out)."""
    return layer.get("_lora")


class _LoraLinear(nn.Module):  # type: ignore[misc]
    def __call__(self, x: Array) -> Array:
        """On rows, or the gradient of `up` would be a product for each row, and their sum."""
        if "_merged" in self and self._gate.weights_na is None:
            weight_io = self["_merged"].T
            return mx.addmm(self.bias, x, weight_io) if "bias" in self else x @ weight_io
        down_ir, up_ro = self["_lora"]
        # A view each, so that the gradients of `x` meet as one sum, which compiles to one kernel.
        low_nr = self._gate(x.reshape(-1, x.shape[-1]) @ down_ir)
        y_no = mx.addmm(super().__call__(x.reshape(-1, x.shape[-1])), low_nr, up_ro)
        return y_no.reshape(*x.shape[:-1], up_ro.shape[1])


class _LoraExperts(nn.Module):  # type: ignore[misc]
    """The s pairs of a token and one of its experts go through sorted by expert."""

    def __call__(self, x: Array, indices: Array) -> Array:
        chosen_s = mx.stop_gradient(indices).flatten()
        order_s = mx.argsort(chosen_s)
        experts_s, tokens_s = chosen_s[order_s], order_s // indices.shape[-1]
        gather = functools.partial(mx.gather_mm, rhs_indices=experts_s, sorted_indices=True)

        def project(name: str, x_s1i: Array, *parts: Any) -> list[Array]:
            outputs = [part(x_s1i, experts_s, sorted_indices=True) for part in parts]
            if f"_{name}" not in self:
                return outputs
            # In float32, as in mlx-lm. On a CPU, gather_mm takes nothing else.
            down_eir, up_ero = (factor.astype(mx.float32) for factor in self[f"_{name}"])
            change_s1o = gather(self._gate(gather(x_s1i, down_eir), tokens_s), up_ero)
            changes = mx.split(change_s1o.astype(x_s1i.dtype), len(parts), -1)
            return [output + change for output, change in zip(outputs, changes, strict=True)]

        x_s1d = x.reshape(-1, 1, x.shape[-1])[tokens_s]
        if isinstance(self, SwitchGLU):
            gate, up = project("gate_up_proj", x_s1d, self.gate_proj, self.up_proj)
            [y_s1d] = project("down_proj", self.activation(up, gate), self.down_proj)
        else:
            [up] = project("up_proj", x_s1d, self.fc1)
            [y_s1d] = project("down_proj", self.activation(up), self.fc2)
        return y_s1d[mx.argsort(order_s)].reshape(*indices.shape, y_s1d.shape[-1])
