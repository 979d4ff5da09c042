"""LoRA on transformers' linear layers and routed experts.

A layer is adapted in place, by wrapping its `forward`. Its path and its weights' names stay.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from mlxcluster.arrays import Array
from mlxcluster.backends.torch.quantized import PackedWeight
from mlxcluster.errors import InputError
from mlxcluster.lm.lora_layers import LoraGate, LoraLayers


class TorchLoraLayers(LoraLayers):
    def __init__(self, modules: Mapping[str, Any]) -> None:
        """`modules` are the model's, by their canonical paths."""
        super().__init__()
        self._modules = modules
        for path, layer in modules.items():
            # A linear layer in groups is block-diagonal, which LoRA's update is not.
            if isinstance(layer, torch.nn.Linear) and not hasattr(layer, "n_groups"):
                self.linears[path] = layer.in_features, layer.out_features
            elif isinstance(layer, Conv1D):
                self.linears[path] = layer.nx, layer.nf
            elif hasattr(layer, "is_concatenated") and path.endswith(".experts"):
                self._add_experts(path, layer)

    def set(self, path: str, down: Array, up: Array) -> None:
        if path in self.experts:
            self._set_experts(path, down, up)
            return
        if path.endswith(".dt_proj") and up.any():
            raise InputError(
                f"transformers reads the weight of {path} without calling the layer, so its LoRA "
                "would be ignored. Pass --backend mlx."
            )
        layer = self._modules[path]
        if not hasattr(layer, "lora"):
            layer.forward = functools.partial(_lora_linear, layer, layer.forward, self.gate)
        layer.lora = down.T, up.T

    def run_experts(self) -> None:
        """Our way from now on, even with no LoRA on them."""
        for path in self.experts:
            self._taken_over(path.rpartition(".")[0])

    def _merge(self, path: str, *, merged: bool) -> None:
        layer = self._modules[path]
        vars(layer).pop("merged_io", None)
        if merged and hasattr(layer, "lora") and type(layer) in (torch.nn.Linear, Conv1D):
            weight_io = layer.weight if isinstance(layer, Conv1D) else layer.weight.T
            vars(layer)["merged_io"] = torch.addmm(weight_io, *layer.lora).detach()

    def _taken_over(self, path: str) -> Any:
        experts = self._modules[path]
        if not hasattr(experts, "loras"):
            experts.forward = functools.partial(_lora_experts, experts, self.gate)
            experts.loras = {}
        return experts

    def _add_experts(self, path: str, experts: Any) -> None:
        for name in (_first_projection(experts), "down_proj"):
            count, inputs, outputs = _weight_eio(experts, name).shape
            self.experts[f"{path}.{name}"] = count, inputs, outputs

    def _set_experts(self, path: str, down_eri: Array, up_eor: Array) -> None:
        module, _, name = path.rpartition(".")
        experts = self._taken_over(module)
        if name == "gate_up_proj" and not experts.is_concatenated:
            up_eor = torch.stack(up_eor.chunk(2, 1), 2).flatten(1, 2)
        # The gradient of an index would be as large as all experts', once for each.
        experts.loras[name] = down_eri.mT.unbind(), up_eor.mT.unbind()


def factors(layer: Any) -> tuple[Array, Array] | None:
    """A linear layer's LoRA, if it has one, as (in, rank) and (rank, out)."""
    return getattr(layer, "lora", None)


def _lora_linear(layer: Any, base: Callable[[Array], Array], gate: LoraGate, x: Array) -> Array:
    """On rows, so that the product is added in place to a tensor that is no view."""
    if "merged_io" in vars(layer) and gate.weights_na is None:
        return torch.nn.functional.linear(x, layer.merged_io.T, layer.bias)
    down_ir, up_ro = layer.lora
    x_ni = x.reshape(-1, x.shape[-1])
    y_no = base(x_ni).addmm_(gate(x_ni.mm(down_ir)), up_ro)
    return y_no.view(*x.shape[:-1], up_ro.shape[1])


def _lora_experts(
    experts: Any, gate: LoraGate, hidden_nd: Array, chosen_nk: Array, weights_nk: Array
) -> Array:
    """The s pairs of a token and one of its experts go through sorted by expert.

    PEFT adds the update to the weights instead, which copies all experts in every pass.
    """
    experts_s, order_s = chosen_nk.flatten().sort(stable=True)
    tokens_s = order_s // chosen_nk.shape[-1]
    used, counts = (x.tolist() for x in experts_s.unique_consecutive(return_counts=True))

    def by_expert(x_si: Array, weights_io: Any) -> Array:
        groups = zip(used, x_si.split(counts), strict=True)
        return torch.cat([rows @ weights_io[e] for e, rows in groups])

    def project(name: str, x_si: Array) -> Array:
        weight = getattr(experts, name)
        if isinstance(weight, PackedWeight) and weight.transposed == experts.is_transposed:
            y_so = weight.times(x_si, list(zip(used, counts, strict=True)))
        else:
            y_so = by_expert(x_si, _weight_eio(experts, name))
        if experts.has_bias:
            y_so += getattr(experts, f"{name}_bias")[experts_s]
        if name in experts.loras:
            downs_ir, ups_ro = experts.loras[name]
            y_so += by_expert(gate(by_expert(x_si, downs_ir), tokens_s), ups_ro)
        return y_so

    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    inner_si = activation(project(_first_projection(experts), hidden_nd[tokens_s]))
    y_sd = project("down_proj", inner_si)
    if getattr(experts, "has_post_expert_norm", False):
        y_sd = experts._apply_post_expert_norm(y_sd, experts_s)
    y_nkd = y_sd[order_s.argsort()].unflatten(0, chosen_nk.shape)
    return (y_nkd * weights_nk[..., None]).sum(1).to(hidden_nd.dtype)


def _first_projection(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _weight_eio(experts: Any, name: str) -> Array:
    weight = getattr(experts, name)
    return weight if experts.is_transposed else weight.mT
