"""The transformers side of `ModelBackend`."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from mlxcluster.arrays import Array, Backend
from mlxcluster.backends.cpu.compiled_twin import CompiledTwin
from mlxcluster.backends.cpu.numpy_twin import Linear, Norm
from mlxcluster.backends.torch.lora import LoraLayers, factors
from mlxcluster.backends.torch.packed_linear import pack
from mlxcluster.backends.torch.weights import TorchWeights
from mlxcluster.errors import InputError
from mlxcluster.lm.backend import Layer, ModelBackend
from mlxcluster.lm.families import family_of
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weights import Wanted

# The name depends on the architecture and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def load(
    source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None
) -> ModelBackend:
    network = TorchModel(source, xp, dtype, only=only)
    model = network.library
    # Other architectures may read a layer's weight instead of calling the layer.
    if frozen and family_of(source.config):
        embedding = model.get_input_embeddings().weight
        for path, layer in model.named_modules():
            if isinstance(layer, torch.nn.Linear) and (not only or only(f"{path}.weight")):
                pack(layer, tied=layer.weight is embedding)
    return network


def free_device_bytes(xp: Backend) -> int | None:
    if xp.device.startswith("cuda"):
        return torch.cuda.mem_get_info(xp.device)[0]
    return torch.mps.recommended_max_memory() if xp.device.startswith("mps") else None


class TorchModel(TorchWeights):
    launch: Callable[..., None] | None = None

    def __init__(
        self, source: ModelSource, xp: Backend, dtype: str, *, only: Wanted | None
    ) -> None:
        super().__init__(source, xp, dtype, only=only)
        model = self._model = self.library
        self._modules = dict(model.named_modules())
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next((name for name in _CACHE_NAMES if name in arguments), "cache")
        lora = LoraLayers(self._modules)
        self.linears, self.experts, self.lora_gate = lora.linears, lora.experts, lora.gate
        self.set_lora: Callable[[str, Array, Array], None] = lora.set

    def forward(self, tokens_bt: Array, last: int) -> Array:
        output = self._model(tokens_bt.long(), use_cache=False, logits_to_keep=last)
        return output.logits[:, -last:]

    def advance(self, tokens_bt: Array, cache: Any) -> tuple[Array, Any]:
        past = {} if cache is None else {self._cache_argument: cache}
        output = self._model(tokens_bt.long(), use_cache=True, logits_to_keep=1, **past)
        if not (caches := [output[name] for name in _CACHE_NAMES if name in output]):
            raise InputError(f"{type(self._model).__name__} keeps no cache, so it cannot sample.")
        return output.logits[:, -1], caches[0]

    def module(self, path: str) -> Any:
        return self._modules.get(path)

    def weight(self, name: str) -> Array | None:
        return operator.getitem(*self._uses[name][0]) if name in self._uses else None

    def head(self, hidden_nd: Array) -> Array:
        return self._model.lm_head(hidden_nd)

    def rotation(self, attention_path: str, positions_n: Array) -> Layer:
        rotary = self._modules.get("model.rotary_emb") or self._modules["model.pos_emb"]
        like = self._model.get_input_embeddings().weight
        cos_n1d, sin_n1d = (x[0, :, None] for x in rotary(like, positions_n[None].long()))
        half = cos_n1d.shape[-1] // 2
        signed_sin_n1d = torch.cat([-sin_n1d[..., :half], sin_n1d[..., half:]], -1)
        return lambda x_nhd: torch.addcmul(x_nhd * cos_n1d, x_nhd.roll(half, -1), signed_sin_n1d)

    def causal_attention(self, q_bhtd: Array, k_bhtd: Array, v_bhtd: Array) -> Array:
        (b, h, t, d), (_, shared_heads, length, _) = q_bhtd.shape, k_bhtd.shape
        repeats = h // shared_heads
        if t < length:  # Heads that share keys go side by side, so that no cache is copied.
            seen = None
            if t > 1:
                seen = q_bhtd.new_ones((t, length), dtype=torch.bool).tril(length - t)
                seen = seen.repeat(repeats, 1)
            q = q_bhtd.reshape(b, shared_heads, -1, d)
            return functional.scaled_dot_product_attention(q, k_bhtd, v_bhtd, seen).reshape(
                b, h, t, d
            )
        k_bhtd, v_bhtd = (x.repeat_interleave(repeats, 1) for x in (k_bhtd, v_bhtd))
        return functional.scaled_dot_product_attention(q_bhtd, k_bhtd, v_bhtd, is_causal=True)

    def twin(self, *, compiled: bool) -> CompiledTwin | None:
        is_packed = all(hasattr(self._modules[path], "panels") for path in self.linears)
        if compiled and is_packed and getattr(self._model.config, "hidden_act", "silu") == "silu":
            return CompiledTwin(self, self._xp, self._describe, self._model.lm_head.panels.kernels)
        return None

    def copy_for_twin(self, most_bytes: float) -> int:
        return 0

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def _describe(self, path: str) -> Any:
        module: Any = self._modules.get(path)
        host = self._xp.to_host
        if path in self.linears:
            pair = factors(module)
            lora = (host(pair[0]), host(pair[1])) if pair else None
            return Linear(module.panels, None if module.bias is None else host(module.bias), lora)
        if hasattr(module, "variance_epsilon"):
            return Norm(host(module.weight), module.variance_epsilon)
        return host(module.weight) if isinstance(module, torch.nn.Embedding) else module
