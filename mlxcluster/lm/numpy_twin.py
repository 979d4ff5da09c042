"""Decoding with NumPy, on the memory of an MLX model's weights. Only for Linux CPUs.

A token takes some 3,000 operations on small arrays. There MLX runs each as a scalar loop on a
thread of its own, which also takes a core from the products. That costs more than the products
do. In training, prompts and gradients, whose arrays are large, stay with MLX.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Host
from mlxcluster.arrays.mlx_setup import mx, nn
from mlxcluster.arrays.numpy_backend import NumpyArrays
from mlxcluster.lm.network import Layer, LoraGate, Network

_SWIGLU_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
# Up to here, OpenBLAS is faster with the weight on the left.
_FEW_ROWS = 12


class _Arrays(NumpyArrays):
    inference = staticmethod(contextlib.nullcontext)

    def transpose(self, x: Array, axes: Any) -> Array:
        return x.transpose(axes)

    def joint_softmax(self, x: Host, y: Host) -> tuple[Host, Host]:
        weights = self.softmax(np.concatenate([x, y], -1))
        return weights[..., : x.shape[-1]], weights[..., x.shape[-1] :]


class NumpyTwin:
    """The parts of a `Network` that a decoding step uses, with its weights as they are now."""

    xp = _Arrays()

    def __init__(self, network: Network, modules: Mapping[str, Any]) -> None:
        self._network = network
        self._modules = modules
        self.module = functools.cache(self._translate)
        self.lora_gate, self.use_threads = LoraGate(), network.use_threads

    @functools.cached_property
    def head(self) -> Layer:
        """Not before it is needed, since a rank that serves may not have loaded it."""
        tied = self._modules["model.embed_tokens"]
        return self.module("lm_head") or _linear(tied, self.lora_gate)

    @staticmethod
    def fits(modules: Mapping[str, Any]) -> bool:
        """Whether the model is in float32, unquantized, and has RMS norms and so SwiGLU."""
        others = nn.LayerNorm | nn.QuantizedLinear | nn.QuantizedEmbedding
        embedding = modules.get("model.embed_tokens")
        is_plain = not any(isinstance(module, others) for module in modules.values())
        return is_plain and embedding is not None and embedding.weight.dtype == mx.float32

    def weight(self, name: str) -> Host | None:
        return None if (found := self._network.weight(name)) is None else np.asarray(found)

    def rotation(self, attention_path: str, positions_n: Host) -> Layer:
        rotate = self._network.rotation(attention_path, mx.array(positions_n))

        @functools.cache
        def tables(half: int) -> tuple[Host, Host]:
            unit = np.broadcast_to(np.arange(2 * half) < half, (positions_n.size, 1, 2 * half))
            cos, sin = np.split(np.asarray(rotate(mx.array(unit, mx.float32))), 2, -1)
            return np.concatenate([cos, cos], -1), np.concatenate([-sin, sin], -1)

        def apply(x_nhd: Host) -> Host:
            cos, signed_sin = tables(half := x_nhd.shape[-1] // 2)
            swapped = np.concatenate([x_nhd[..., half:], x_nhd[..., :half]], -1)
            return x_nhd * cos + swapped * signed_sin

        return apply

    def causal_attention(self, q_bhtd: Host, k_bhtd: Host, v_bhtd: Host) -> Host:
        (b, _, t, d), (_, shared_heads, length, _) = q_bhtd.shape, k_bhtd.shape
        scores = (q_bhtd * d**-0.5).reshape(b, shared_heads, -1, d) @ k_bhtd.swapaxes(-1, -2)
        if t > 1:
            future = np.triu(np.full((t, t), -np.inf, np.float32), 1)
            scores.reshape(-1, t, length)[..., -t:] += future
        return (self.xp.softmax(scores) @ v_bhtd).reshape(q_bhtd.shape)

    def _translate(self, path: str) -> Any:
        module = self._modules.get(path)
        if path in self._network.linears:
            return _linear(module, self.lora_gate)
        if isinstance(module, nn.Embedding):
            return np.asarray(module.weight).__getitem__
        if isinstance(module, nn.RMSNorm):
            return functools.partial(_rms_norm, np.asarray(module.weight), module.eps)
        for names in _SWIGLU_NAMES:
            if f"{path}.{names[0]}" in self._network.linears:
                return functools.partial(_swiglu, *(self.module(f"{path}.{n}") for n in names))
        return module  # A block or a mixer, of which it only matters that it exists.


def _linear(layer: Any, gate: LoraGate) -> Callable[[Host], Host]:
    base = layer.get("base", layer)
    weight = np.asarray(base["weight"])
    bias, down_ir, up_ro = (
        None if x is None else np.asarray(x)
        for x in (base.get("bias"), layer.get("down_ir"), layer.get("up_ro"))
    )

    def apply(x_nd: Host) -> Host:
        y = (weight @ x_nd.T).T if len(x_nd) <= _FEW_ROWS else x_nd @ weight.T
        y = y if bias is None else y + bias
        return np.ascontiguousarray(y) if down_ir is None else gate(x_nd @ down_ir) @ up_ro + y

    return apply


def _rms_norm(weight: Host, eps: float, x: Host) -> Host:
    return x * ((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) ** -0.5 * weight


def _swiglu(gate: Layer, up: Layer, down: Layer, x_nd: Host) -> Host:
    gates = gate(x_nd)
    return down(gates / (1 + np.exp(np.minimum(-gates, 88))) * up(x_nd))
