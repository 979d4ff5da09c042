"""The CPU decoder: Llama's block on NumPy arrays and the C kernels, in place of a `Stage`.

A token takes some 3,000 operations on small arrays, and on a Linux CPU the frameworks spend longer
on those than on the products. This is only an accelerator for inference. It reads the library's own
weights, and is used only if it gives the library's result when the model loads.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from mlxcluster.arrays import Array, Host
from mlxcluster.arrays.numpy_backend import NumpyArrays
from mlxcluster.arrays.protocol import CAUSAL
from mlxcluster.backends.cpu.kernels import Dense, Kernels, Panels, QuantizedMatrix
from mlxcluster.inference.attention import HIDDEN, Attention
from mlxcluster.inference.decoder import Caching
from mlxcluster.lm.lora_layers import gated
from mlxcluster.lm.quantization import Packed, dequantize
from mlxcluster.lm.stage import Stage

Layer = Callable[[Host], Host]

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# Up to here, OpenBLAS is faster with the weight on the left.
_FEW_ROWS = 12


class HostWeights(Protocol):
    """What a backend supplies of its modules, all in float32."""

    def matrix(self, linear: Any) -> Host | Panels:
        """(out, in)."""

    def packed(self, layer: Any) -> Packed | None:
        """In place of its matrix, if that is quantized."""

    def factors(self, linear: Any) -> tuple[Array, Array] | None:
        """LoRA's, as (in, rank) and (rank, out)."""

    def rotations(self, positions: int) -> tuple[Array, Array]:
        """The rotary embedding's cosines and sines, as (position, half a head's features)."""


def is_llama_like(stage: Stage) -> bool:
    """The probe is too short to show what depends on the length, so that is ruled out here."""
    source = stage.source
    is_plain = stage.caching is Caching.PACKED and not source.has_sliding_window
    return is_plain and source.model_type in _MODEL_TYPES and not source.needs_a_quantizer


class _Arrays(NumpyArrays):
    inference = staticmethod(contextlib.nullcontext)

    def attention(self, q: Host, k: Host, v: Host, mask: Any, scale: float, _: None) -> Host:
        (_, _, n, d), (_, key_heads, keys, _) = q.shape, k.shape
        scores = (q * scale).reshape(1, key_heads, -1, d) @ k.swapaxes(-1, -2)
        by_query = scores.reshape(-1, n, keys)
        if mask is not CAUSAL:
            by_query += mask
        elif n > 1:
            by_query[..., -n:] += np.triu(np.full((n, n), HIDDEN, np.float32), 1)
        return (self.softmax(scores) @ v).reshape(q.shape)


class CpuDecoder:
    """With the weights and the adapter as they are when it is made."""

    xp: Any = _Arrays()
    caching = Caching.PACKED

    def __init__(self, stage: Stage, weights: HostWeights, kernels: Kernels | None) -> None:
        self._stage, self._weights, self._host = stage, weights, stage.xp.to_host
        self.kernels, self._eps = kernels, stage.source.text_config["rms_norm_eps"]
        self._ops: Any = kernels or _NumpyOps
        self._gate: list[Host | None] = [None]  # No layer refers back to this object.
        self._cos = self._signed_sin = np.empty(0)
        self._blocks = [self._block(stage.model.layers[i]) for i in stage.blocks]

    def gate_lora(self, weights_na: Host | None) -> None:
        self._gate[0] = weights_na

    def run(
        self, tokens_bt: Host, starts_b: Host, x_nd: Host | None, attention: Any, state: None
    ) -> tuple[Host, None]:
        if x_nd is None:
            x_nd = self._embed(tokens_bt[:, 0])
        if not self._blocks:
            return x_nd, None
        rotate, attend, n = self._rotation(starts_b), self._attention(attention), len(x_nd)
        for number, (norm, q, k, v, q_norm, k_norm, out, mlp_norm, gate, up, down) in enumerate(
            self._blocks
        ):
            normed_nd, heads = norm(x_nd), (n, -1, self._cos.shape[-1])
            q_nhd, k_nhd, v_nhd = (project(normed_nd).reshape(heads) for project in (q, k, v))
            if q_norm:
                q_nhd, k_nhd = q_norm(q_nhd), k_norm(k_nhd)
            x_nd = x_nd + out(attend(number, rotate(q_nhd), rotate(k_nhd), v_nhd).reshape(n, -1))
            normed_nd = mlp_norm(x_nd)
            x_nd = x_nd + down(self._ops.swiglu(gate(normed_nd), up(normed_nd)))
        return x_nd, None

    def logits(self, hidden_nd: Host) -> Host:
        norm, head = self._head
        return head(norm(hidden_nd))

    def _embed(self, tokens_n: Host) -> Host:
        embedding = self._stage.model.library.model.embed_tokens
        if packed := self._weights.packed(embedding):
            return dequantize(packed.select(tokens_n))
        return self._host(embedding.weight)[tokens_n]

    @functools.cached_property
    def _head(self) -> tuple[Layer, Layer]:
        library = self._stage.model.library
        head = getattr(library, "lm_head", None) or library.model.embed_tokens
        return self._norm(library.model.norm), self._linear(head)

    def _block(self, block: Any) -> list[Any]:
        mixer, mlp = block.self_attn, block.mlp
        qk_norms = [getattr(mixer, name, None) for name in ("q_norm", "k_norm")]
        return [
            self._norm(block.input_layernorm),
            *map(self._linear, (mixer.q_proj, mixer.k_proj, mixer.v_proj)),
            *(None if norm is None else self._norm(norm) for norm in qk_norms),
            self._linear(mixer.o_proj),
            self._norm(block.post_attention_layernorm),
            *map(self._linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj)),
        ]

    def _norm(self, norm: Any) -> Layer:
        return functools.partial(self._ops.rms_norm, self._host(norm.weight), self._eps)

    def _linear(self, layer: Any) -> Layer:
        packed, gate = self._weights.packed(layer), self._gate
        matrix: Host | Panels | QuantizedMatrix
        if packed and self.kernels:
            matrix = QuantizedMatrix(self.kernels, packed)
        else:
            matrix = self._weights.matrix(layer)
        bias = None if getattr(layer, "bias", None) is None else self._host(layer.bias)
        factors = self._weights.factors(layer)
        lora = factors and (self._host(factors[0]), self._host(factors[1]))
        base: Layer
        if isinstance(matrix, Panels | QuantizedMatrix):
            base, fused = Dense(matrix, bias), lora and Dense(matrix, bias, lora)
        else:
            base, fused = functools.partial(_multiply, matrix, bias), None
        if not lora:
            return base

        def adapted(x_ni: Host) -> Host:
            if gate[0] is not None:
                return gated(x_ni @ lora[0], gate[0]) @ lora[1] + base(x_ni)
            return fused(x_ni) if fused else x_ni @ lora[0] @ lora[1] + base(x_ni)

        return adapted

    def _rotation(self, positions_n: Host) -> Layer:
        if (needed := int(positions_n.max()) + 1) > len(self._cos):
            most = min(2 * needed, max(needed, self._stage.source.context_tokens or needed))
            cos, sin = (self._host(x)[:, None] for x in self._weights.rotations(most))
            self._cos, self._signed_sin = np.tile(cos, 2), np.concatenate([-sin, sin], -1)
        tables = self._cos[positions_n], self._signed_sin[positions_n]
        return functools.partial(self._ops.rotate, *tables)

    def _attention(self, attention: Attention) -> Callable[[int, Host, Host, Host], Host]:
        def by_tiles(layer: int, q: Host, k: Host, v: Host) -> Host:
            return attention(q[:, :, None], k[:, :, None], v[:, :, None], q.shape[-1] ** -0.5)

        if not (kernels := self.kernels):
            return by_tiles
        visible = kernels.visible(attention.spans)
        return lambda layer, q, k, v: kernels.attend(q, *attention.store(layer, k, v), visible)


class _NumpyOps:
    """As the kernels of the same names."""

    @staticmethod
    def rms_norm(weight: Host, eps: float, x: Host) -> Host:
        return x * ((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps) ** -0.5 * weight

    @staticmethod
    def swiglu(gate: Host, x: Host) -> Host:
        return gate / (1 + np.exp(np.minimum(-gate, 88))) * x

    @staticmethod
    def rotate(cos_n1d: Host, signed_sin_n1d: Host, x_nhd: Host) -> Host:
        half = x_nhd.shape[-1] // 2
        swapped = np.concatenate([x_nhd[..., half:], x_nhd[..., :half]], -1)
        return x_nhd * cos_n1d + swapped * signed_sin_n1d


def _multiply(weight_oi: Host, bias: Host | None, x_ni: Host) -> Host:
    y = (weight_oi @ x_ni.T).T if len(x_ni) <= _FEW_ROWS else x_ni @ weight_oi.T
    return np.ascontiguousarray(y if bias is None else y + bias)
