"""What makes a transformers model faster on a CPU: packed linear layers, and the CPU decoder."""

from typing import Any

import torch

from mlxcluster.arrays import Array
from mlxcluster.backends.cpu.decoder import CpuDecoder, is_llama_like
from mlxcluster.backends.cpu.kernels import Panels, load_kernels
from mlxcluster.backends.torch import lora
from mlxcluster.backends.torch.packed_linear import pack
from mlxcluster.backends.torch.quantized import PackedWeight
from mlxcluster.lm.quantization import Packed
from mlxcluster.lm.stage import Stage


class Accelerator:
    factors = staticmethod(lora.factors)

    def __init__(self, stage: Stage, *, frozen: bool, ends: bool) -> None:
        self._stage, self._library = stage, stage.model.library
        held = [stage.model.layers[i] for i in stage.blocks]
        held += [self._library.get_output_embeddings()] if ends else []
        modules = (module for part in held if part is not None for module in part.modules())
        self._linears: list[Any] = [module for module in modules if type(module) is torch.nn.Linear]
        embedding = self._library.get_input_embeddings().weight
        self._plain = [layer for layer in self._linears if not self.packed(layer)]
        for layer in self._plain if frozen else ():
            pack(layer, tied=layer.weight is embedding)

    def copy_weights(self, most_bytes: float) -> int:
        return 0

    def decoder(self) -> CpuDecoder | None:
        is_float32 = self._stage.dtype == "float32"
        is_laid_out = all(hasattr(layer, "panels") for layer in self._plain)
        if is_llama_like(self._stage) and is_float32 and is_laid_out and load_kernels():
            return CpuDecoder(self._stage, self, load_kernels())
        return None

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def matrix(self, linear: Any) -> Panels:
        return linear.panels

    def packed(self, layer: Any) -> Packed | None:
        weight = layer._parameters.get("weight")
        return weight.host.packed if isinstance(weight, PackedWeight) and weight.host else None

    def rotations(self, positions: int) -> tuple[Array, Array]:
        cos, sin = self._library.model.rotary_emb(torch.zeros(()), torch.arange(positions)[None])
        half = cos.shape[-1] // 2
        return cos[0, :, :half], sin[0, :, :half]
