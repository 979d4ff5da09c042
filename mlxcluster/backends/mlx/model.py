"""The mlx-lm side of `ModelBackend`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Backend
from mlxcluster.backends.cpu.kernels import Panels, fits_bfloat16, load_kernels
from mlxcluster.backends.mlx.cpu_arrays import MlxCpuBackend
from mlxcluster.backends.mlx.setup import mx, nn

# isort: split
from mlx_lm.models.cache import make_prompt_cache
from threadpoolctl import ThreadpoolController

from mlxcluster.backends.cpu.compiled_twin import CompiledTwin
from mlxcluster.backends.cpu.numpy_twin import Linear, Norm, NumpyTwin
from mlxcluster.backends.mlx.lora import LoraLayers, factors
from mlxcluster.backends.mlx.weights import MlxWeights
from mlxcluster.lm.backend import Layer, ModelBackend, free_bytes
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import canonical, is_transposed
from mlxcluster.lm.weights import Wanted


def load(
    source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None
) -> ModelBackend:
    if isinstance(xp, MlxCpuBackend):
        return MlxCpuModel(source, xp, dtype, frozen=frozen, only=only)
    return MlxModel(source, xp, dtype, frozen=frozen, only=only)


def free_device_bytes(xp: Backend) -> int | None:
    if xp.device == "cpu":
        return None
    about = mx.device_info()
    return about.get("max_recommended_working_set_size") or about.get("free_memory")


class MlxModel(MlxWeights):
    def __init__(
        self, source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None
    ) -> None:
        super().__init__(source, xp, dtype, frozen=frozen, only=only)
        self._model = self.library
        self._type = source.model_type
        self.launch: Callable[..., None] | None = mx.async_eval
        self._modules = {canonical(self._type, p): m for p, m in self.library.named_modules()}
        lora = LoraLayers(self._modules, self._type)
        self.linears, self.experts, self.lora_gate = lora.linears, lora.experts, lora.gate
        self.set_lora: Callable[[str, Array, Array], None] = lora.set

    def forward(self, tokens_bt: Array, last: int) -> Array:
        # Outside training mode, some models pick Metal kernels that have no gradient.
        self._model.train()
        for layer in self._modules.values():
            if isinstance(layer, nn.Dropout):
                layer.eval()
        logits = self._model(tokens_bt)[:, -last:]
        self._model.eval()
        return logits

    def advance(self, tokens_bt: Array, cache: Any) -> tuple[Array, Any]:
        cache = cache or make_prompt_cache(self._model)
        if tokens_bt.shape[1] > 1:  # Apart, so that the prompt's logits are never evaluated.
            self._model(tokens_bt[:, :-1], cache=cache)
        return self._model(tokens_bt[:, -1:], cache=cache)[:, 0], cache

    def module(self, path: str) -> Any:
        return self._modules.get(path)

    def weight(self, name: str) -> Array | None:
        path, _, leaf = name.rpartition(".")
        found = self._modules[path].get(leaf)
        return None if found is None else self._relayout(name, found)

    def head(self, hidden_nd: Array) -> Array:
        if "lm_head" in self._modules:
            return self._modules["lm_head"](hidden_nd)
        tied = "transformer.wte" if self._type == "gpt2" else "model.embed_tokens"
        return self._modules[tied].as_linear(hidden_nd)

    def rotation(self, attention_path: str, positions_n: Array) -> Layer:
        rope = self._modules[attention_path].rope
        return lambda x_nhd: rope(x_nhd[:, :, None], offset=positions_n)[:, :, 0]

    def causal_attention(self, q_bhtd: Array, k_bhtd: Array, v_bhtd: Array) -> Array:
        return self._xp.causal_attention(q_bhtd, k_bhtd, v_bhtd)

    def twin(self, *, compiled: bool) -> NumpyTwin | None:
        return None

    def copy_for_twin(self, most_bytes: float) -> int:
        return 0

    def use_threads(self, count: int) -> None:
        pass  # Metal and Accelerate decide for themselves.

    def _relayout(self, name: str, weight: Array) -> Array:
        is_swapped = is_transposed(self._type, name) or name.endswith("conv.conv.weight")
        return weight.swapaxes(-1, -2) if is_swapped else weight


class MlxCpuModel(MlxModel):
    """Without the work that MLX's fallbacks for its fused kernels waste on a CPU."""

    # Up to here, OpenBLAS is faster with the weight on the left.
    FEW_ROWS = 12

    def __init__(
        self, source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None
    ) -> None:
        super().__init__(source, xp, dtype, frozen=frozen, only=only)
        self.launch = None
        others = nn.LayerNorm | nn.QuantizedLinear | nn.QuantizedEmbedding
        embedding = self._modules.get("model.embed_tokens")
        is_plain = not any(isinstance(module, others) for module in self._modules.values())
        self._has_twin = is_plain and embedding is not None and embedding.weight.dtype == mx.float32
        # A copy of every linear layer's weight for the kernels, or of none. None until settled.
        self._panels: dict[str, Panels] | None = None if frozen and self._has_twin else {}

    def twin(self, *, compiled: bool) -> NumpyTwin | None:
        if not self._has_twin:
            return None
        mx.eval([factors(self._modules[path]) for path in self.linears])  # Slow one by one.
        if compiled and self._panels is None:
            self.copy_for_twin(free_bytes(self._xp) / 2)
        if compiled and (panels := self._panels):
            describe = functools.partial(self._describe, panels)
            return CompiledTwin(self, self._xp, describe, panels["lm_head"].kernels)
        return NumpyTwin(self, self._xp, functools.partial(self._describe, {}))

    def copy_for_twin(self, most_bytes: float) -> int:
        if self._panels is None:
            paths, self._panels = {*self.linears, "lm_head"}, {}
            weights = {path: np.asarray(self._layer(path)["weight"]) for path in paths}
            has_room = sum(weight.nbytes for weight in weights.values()) / 2 <= most_bytes
            if (
                has_room
                and all(map(fits_bfloat16, weights.values()))
                and (kernels := load_kernels())
            ):
                self._panels = {path: Panels(kernels, weight) for path, weight in weights.items()}
        return sum(panels.words.nbytes for panels in self._panels.values())

    def module(self, path: str) -> Any:
        found = super().module(path)
        if path in self.linears:
            return functools.partial(self._linear, found)
        return functools.partial(self._mlp, path) if f"{path}.gate_proj" in self.linears else found

    def head(self, hidden_nd: Array) -> Array:
        layer = self._modules.get("lm_head") or self._modules.get("model.embed_tokens")
        if type(layer) in (nn.Linear, nn.Embedding):
            return self._product(layer, hidden_nd)
        return super().head(hidden_nd)

    def _mlp(self, path: str, x_nd: Array) -> Array:
        gate, up, down = (self.module(f"{path}.{name}_proj") for name in ("gate", "up", "down"))
        return down(self._xp.swiglu(gate(x_nd), up(x_nd)))

    def _linear(self, layer: Any, x_nd: Array) -> Array:
        if not isinstance(layer, nn.Linear):
            return layer(x_nd)
        product = self._product(layer, x_nd)
        if lora := factors(layer):
            return mx.addmm(product, self.lora_gate(x_nd @ lora[0]), lora[1])
        return product

    def _product(self, layer: Any, x_nd: Array) -> Array:
        weight, few = layer["weight"], x_nd.shape[0] <= self.FEW_ROWS
        product = (weight @ x_nd.T).T if few else x_nd @ weight.T
        return product + layer["bias"] if "bias" in layer else product

    def rotation(self, attention_path: str, positions_n: Array) -> Layer:
        """Sines and cosines once for all layers, read off the rotation of (1, ..., 0, ...)."""
        rotate = super().rotation(attention_path, positions_n)

        @functools.cache
        def tables(half: int, dtype: Any) -> tuple[Array, Array]:
            unit = mx.broadcast_to(mx.arange(2 * half) < half, (positions_n.size, 1, 2 * half))
            cos, sin = mx.split(rotate(unit.astype(mx.float32)).astype(dtype), 2, -1)
            return mx.concatenate([cos, cos], -1), mx.concatenate([-sin, sin], -1)

        def apply(x_nhd: Array) -> Array:
            half = x_nhd.shape[-1] // 2
            cos, signed_sin = tables(half, x_nhd.dtype)
            return x_nhd * cos + mx.concatenate(mx.split(x_nhd, 2, -1)[::-1], -1) * signed_sin

        return apply

    def use_threads(self, count: int) -> None:
        self._thread_pools.limit(limits=count, user_api="blas")  # MLX's, and NumPy's own.

    def _describe(self, panels: dict[str, Panels], path: str) -> Any:
        if path in self.linears or path == "lm_head":
            base = self._layer(path)
            pair = factors(base)
            lora = (np.asarray(pair[0]), np.asarray(pair[1])) if pair else None
            bias = np.asarray(base["bias"]) if "bias" in base else None
            return Linear(panels.get(path) or np.asarray(base["weight"]), bias, lora)
        if isinstance(module := self._modules.get(path), nn.RMSNorm):
            return Norm(np.asarray(module.weight), module.eps)
        return np.asarray(module.weight) if isinstance(module, nn.Embedding) else module

    def _layer(self, path: str) -> Any:
        """A head that is not there is the embedding."""
        return self._modules.get(path) or self._modules["model.embed_tokens"]

    @functools.cached_property
    def _thread_pools(self) -> Any:
        return ThreadpoolController()
