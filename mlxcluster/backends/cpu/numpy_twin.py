"""Decoding with NumPy, on the memory of a float32 model's weights. Only for Linux CPUs.

A token takes some 3,000 operations on small arrays. There MLX runs each as a scalar loop on a
thread of its own, which also takes a core from the products. That costs more than the products
do. In training, prompts and gradients, whose arrays are large, stay with the framework.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mlxcluster.arrays import Array, Backend, Host
from mlxcluster.arrays.numpy_backend import NumpyArrays
from mlxcluster.lm.backend import Layer, LoraGate, ModelBackend
from mlxcluster.lm.decoder import indices
from mlxcluster.lm.mixers import Attention

_SWIGLU_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
# Up to here, OpenBLAS is faster with the weight on the left.
_FEW_ROWS = 12


class Linear(NamedTuple):
    weight_oi: Any
    bias: Host | None
    lora: tuple[Host, Host] | None  # Adds `x @ lora[0] @ lora[1]`.


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Host
    eps: float


# The module at a path as a `Linear`, a `Norm` or an embedding's table. Any other comes as it is.
Describe = Callable[[str], Any]


class _Arrays(NumpyArrays):
    inference = staticmethod(contextlib.nullcontext)

    def transpose(self, x: Array, axes: Any) -> Array:
        return x.transpose(axes)

    def joint_softmax(self, x: Host, y: Host) -> tuple[Host, Host]:
        weights = self.softmax(np.concatenate([x, y], -1))
        return weights[..., : x.shape[-1]], weights[..., x.shape[-1] :]


class NumpyTwin:
    """The parts of a `ModelBackend` that a decoding step uses, with its weights as they are now.

    Its norms must be RMS norms, and its MLPs SwiGLU.
    """

    xp = _Arrays()
    attention: type[Attention] = Attention

    def __init__(self, network: ModelBackend, xp: Backend, describe: Describe) -> None:
        self._network, self._their_xp, self._describe = network, xp, describe
        self._rotate: Callable[..., Host] = _rotate
        self._swiglu: Callable[..., Host] = _swiglu
        # No layer refers back to the twin, so it goes at once, and the old adapter with it.
        self._layers: dict[str, Any] = {}
        self._turns: list[Host] = [np.empty(0)]
        self.lora_gate, self.use_threads = LoraGate(), network.use_threads

    def module(self, path: str) -> Any:
        """Not before it is needed, since a rank that serves may not have loaded it."""
        if path not in self._layers:
            self._layers[path] = self._translate(path)
        return self._layers[path]

    def head(self, hidden_nd: Host) -> Host:
        return self.module("lm_head")(hidden_nd)

    def weight(self, name: str) -> Host | None:
        found = self._network.weight(name)
        return None if found is None else self._their_xp.to_host(found)

    def rotation(self, attention_path: str, positions_n: Host) -> Layer:
        @functools.cache
        def tables(features: int) -> list[Host]:
            if (needed := positions_n.max() + 1) > len(self._turns[0]):
                self._turns = self._turns_up_to(2 * needed, attention_path, features)
            return [table[positions_n] for table in self._turns]

        return lambda x_nhd: self._rotate(*tables(x_nhd.shape[-1]), x_nhd)

    def causal_attention(self, q_bhtd: Host, k_bhtd: Host, v_bhtd: Host) -> Host:
        (b, _, t, d), (_, shared_heads, length, _) = q_bhtd.shape, k_bhtd.shape
        scores = (q_bhtd * d**-0.5).reshape(b, shared_heads, -1, d) @ k_bhtd.swapaxes(-1, -2)
        if t > 1:
            future = np.triu(np.full((t, t), -np.inf, np.float32), 1)
            scores.reshape(-1, t, length)[..., -t:] += future
        return (self.xp.softmax(scores) @ v_bhtd).reshape(q_bhtd.shape)

    def _translate(self, path: str) -> Any:
        for names in _SWIGLU_NAMES:
            if f"{path}.{names[0]}" in self._network.linears:
                return functools.partial(
                    _mlp, self._swiglu, *(self.module(f"{path}.{n}") for n in names)
                )
        match found := self._describe(path):
            case Linear():
                return self._linear(found)
            case Norm():
                return self._norm(found)
            case np.ndarray():
                return found.__getitem__
        return found  # A block or a mixer, of which it only matters that it exists.

    def _turns_up_to(self, positions: int, attention_path: str, features: int) -> list[Host]:
        """Cosines and signed sines, read off the framework's rotation of (1, ..., 0, ...)."""
        xp, unit = self._their_xp, np.repeat([1.0, 0.0], features // 2)
        rotate = self._network.rotation(attention_path, indices(xp, range(positions)))
        cos, sin = np.split(xp.to_host(rotate(xp.asarray(np.tile(unit, (positions, 1, 1))))), 2, -1)
        return [np.concatenate([cos, cos], -1), np.concatenate([-sin, sin], -1)]

    def _linear(self, layer: Linear) -> Layer:
        (weight, bias, lora), gate = layer, self.lora_gate

        def apply(x_nd: Host) -> Host:
            y = (weight @ x_nd.T).T if len(x_nd) <= _FEW_ROWS else x_nd @ weight.T
            y = y if bias is None else y + bias
            return gate(x_nd @ lora[0]) @ lora[1] + y if lora else np.ascontiguousarray(y)

        return apply

    def _norm(self, norm: Norm) -> Layer:
        weight, eps = norm
        return lambda x: x * ((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) ** -0.5 * weight


def _rotate(cos_n1d: Host, signed_sin_n1d: Host, x_nhd: Host) -> Host:
    half = x_nhd.shape[-1] // 2
    swapped = np.concatenate([x_nhd[..., half:], x_nhd[..., :half]], -1)
    return x_nhd * cos_n1d + swapped * signed_sin_n1d


def _swiglu(gates: Host, x: Host) -> Host:
    return gates / (1 + np.exp(np.minimum(-gates, 88))) * x


def _mlp(swiglu: Callable[..., Host], gate: Layer, up: Layer, down: Layer, x_nd: Host) -> Host:
    return down(swiglu(gate(x_nd), up(x_nd)))
