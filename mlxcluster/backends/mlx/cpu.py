"""What makes an mlx-lm model faster on a Linux CPU: the CPU decoder, on MLX's own memory."""

import functools
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from mlxcluster.arrays import Array, Host
from mlxcluster.backends.cpu.decoder import CpuDecoder, is_llama_like
from mlxcluster.backends.cpu.kernels import Panels, fits_bfloat16, load_kernels
from mlxcluster.backends.mlx import lora
from mlxcluster.backends.mlx.cpu_arrays import MlxCpuBackend
from mlxcluster.backends.mlx.setup import mx, nn
from mlxcluster.lm.stage import Stage


class Accelerator:
    factors = staticmethod(lora.factors)

    def __init__(self, stage: Stage, *, frozen: bool, ends: bool) -> None:
        self._stage, self._ends = stage, ends
        self._blocks = [stage.model.layers[i] for i in stage.blocks]
        # A copy of every linear layer's weight for the kernels, or of none. None until settled.
        self._panels: dict[int, Panels] | None = None if frozen else {}

    def copy_weights(self, most_bytes: float) -> int:
        if self._panels is None and self._applies:
            weights = {id(layer): np.asarray(layer.weight) for layer in self._linears}
            has_room = sum(weight.nbytes for weight in weights.values()) / 2 <= most_bytes
            kernels = has_room and all(map(fits_bfloat16, weights.values())) and load_kernels()
            self._panels = {i: Panels(kernels, w) for i, w in weights.items()} if kernels else {}
        return sum(panels.words.nbytes for panels in (self._panels or {}).values())

    def decoder(self) -> CpuDecoder | None:
        if not self._applies:
            return None
        mx.eval([lora.factors(layer) or () for layer in self._linears])  # Slow one by one.
        return CpuDecoder(self._stage, self, load_kernels() if self._panels else None)

    def use_threads(self, count: int) -> None:
        _thread_pools().limit(limits=count, user_api="blas")  # MLX's, and NumPy's own.

    def matrix(self, linear: Any) -> Host | Panels:
        return self._panels[id(linear)] if self._panels else np.asarray(linear.weight)

    def rotations(self, positions: int) -> tuple[Array, Array]:
        """Read off the rotation of (1, ..., 0, ...)."""
        mixer = self._blocks[0].self_attn
        features = mixer.q_proj.weight.shape[0] // mixer.n_heads
        unit = mx.tile(mx.arange(features) < features // 2, (1, 1, positions, 1))
        cos, sin = mx.split(mixer.rope(unit.astype(mx.float32))[0, 0], 2, -1)
        return cos, sin

    @property
    def _applies(self) -> bool:
        if not (isinstance(self._stage.xp, MlxCpuBackend) and is_llama_like(self._stage)):
            return False
        return all(layer.weight.dtype == mx.float32 for layer in self._linears)

    @functools.cached_property
    def _linears(self) -> list[Any]:
        library = self._stage.model.library
        found = [m for block in self._blocks for m in block.modules() if isinstance(m, nn.Linear)]
        return found + [library.get("lm_head", library.model.embed_tokens)] * self._ends


_thread_pools = functools.cache(ThreadpoolController)
