"""What makes an mlx-lm model faster on a Linux CPU: the CPU kernels and the CPU decoder."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from mlxcluster.arrays import Array, Host
from mlxcluster.backends.cpu.decoder import CpuDecoder, is_llama_like
from mlxcluster.backends.cpu.kernels import Dense, Panels, fits_bfloat16, load_kernels
from mlxcluster.backends.mlx import lora
from mlxcluster.backends.mlx.arrays import needs_no_gradient
from mlxcluster.backends.mlx.cpu_arrays import MlxCpuBackend, replace_gelu
from mlxcluster.backends.mlx.patching import mix_in
from mlxcluster.backends.mlx.quantized_cpu import OnKernels, format_of
from mlxcluster.backends.mlx.setup import mx, nn
from mlxcluster.lm.quantization import Packed
from mlxcluster.lm.stage import Stage

_FEW_ROWS = 16  # For more, OpenBLAS and its threads are faster.
_HEADS = ("lm_head", "embed_tokens", "wte")  # The first that there is.


class Accelerator:
    factors = staticmethod(lora.factors)

    def __init__(self, stage: Stage, *, frozen: bool, ends: bool) -> None:
        self._stage, self._blocks = stage, [stage.model.layers[i] for i in stage.blocks]
        if isinstance(stage.xp, MlxCpuBackend):
            replace_gelu(stage.model.library)
        modules = (module for block in self._blocks for module in block.modules())
        self._layers = [m for m in modules if isinstance(m, nn.Linear | nn.QuantizedLinear)]
        if ends:
            outer = dict(stage.model.library.named_modules())
            heads = (m for name in _HEADS for path, m in outer.items() if path.endswith(name))
            self._layers += itertools.islice(heads, 1)
        self._linears = [m for m in self._layers if isinstance(m, nn.Linear | nn.Embedding)]
        self._is_float32 = stage.dtype == "float32" and isinstance(stage.xp, MlxCpuBackend)
        for layer in self._linears if self._is_float32 else ():
            mix_in(layer, _Linear if isinstance(layer, nn.Linear) else _Embedding)
        # A copy of every linear layer's weight for the kernels, or of none. None until settled.
        self._panels: dict[int, Panels] | None = None if frozen else {}

    def copy_weights(self, most_bytes: float) -> int:
        if self._panels is None and self._is_float32:
            weights = {id(layer): np.asarray(layer.weight) for layer in self._linears}
            has_room = sum(weight.nbytes for weight in weights.values()) / 2 <= most_bytes
            kernels = has_room and all(map(fits_bfloat16, weights.values())) and load_kernels()
            self._panels = {i: Panels(kernels, w) for i, w in weights.items()} if kernels else {}
            for layer in self._linears if self._panels else ():
                bias = np.asarray(layer.bias) if "bias" in layer else None
                # An idle thread of the kernels would spin on the core that MLX needs in between.
                vars(layer)["_dense"] = Dense(self._panels[id(layer)], bias, threaded=False)
        return sum(panels.words.nbytes for panels in (self._panels or {}).values())

    def decoder(self) -> CpuDecoder | None:
        if not (self._is_float32 and is_llama_like(self._stage)):
            return None
        quantized = [layer for layer in self._layers if "scales" in layer]
        kernels = load_kernels() if self._panels or quantized else None
        if quantized and not (kernels and all(map(self.packed, quantized))):
            return None
        mx.eval([lora.factors(layer) or () for layer in self._layers])  # Slow one by one.
        return CpuDecoder(self._stage, self, kernels)

    def use_threads(self, count: int) -> None:
        _thread_pools().limit(limits=count, user_api="blas")  # MLX's, and NumPy's own.

    def matrix(self, linear: Any) -> Host | Panels:
        return self._panels[id(linear)] if self._panels else np.asarray(linear.weight)

    def packed(self, layer: Any) -> Packed | None:
        if not isinstance(layer, OnKernels):
            return None
        parts = (layer[name] for name in ("weight", "scales", "biases") if name in layer)
        return Packed(format_of(layer), *map(self._stage.xp.to_host, parts))

    def rotations(self, positions: int) -> tuple[Array, Array]:
        """Read off the rotation of (1, ..., 0, ...)."""
        mixer = self._blocks[0].self_attn
        features = mixer.q_proj.weight.shape[0] // mixer.n_heads
        unit = mx.tile(mx.arange(features) < features // 2, (1, 1, positions, 1))
        cos, sin = mx.split(mixer.rope(unit.astype(mx.float32))[0, 0], 2, -1)
        return cos, sin


class _OnPanels(nn.Module):  # type: ignore[misc]
    """A layer that multiplies by the kernels' copy of its weight, where no gradient is needed."""

    _dense: Dense | None = None

    def _multiply(self, x: Array, otherwise: Callable[[Array], Array]) -> Array:
        if not (self._dense and needs_no_gradient.get()) or x.size > _FEW_ROWS * x.shape[-1]:
            return otherwise(x)
        x_i = np.asarray(x)
        return mx.array(self._dense(x_i.reshape(-1, x_i.shape[-1])).reshape(*x_i.shape[:-1], -1))


class _Linear(_OnPanels):
    def __call__(self, x: Array) -> Array:
        return self._multiply(x, super().__call__)


class _Embedding(_OnPanels):
    def as_linear(self, x: Array) -> Array:
        return self._multiply(x, super().as_linear)


_thread_pools = functools.cache(ThreadpoolController)
