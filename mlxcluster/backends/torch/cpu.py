"""What makes a transformers model faster on a CPU: packed linear layers, and the CPU decoder."""

from typing import Any

import torch

from mlxcluster.arrays import Array
from mlxcluster.backends.cpu.decoder import CpuDecoder, is_llama_like
from mlxcluster.backends.cpu.kernels import Panels
from mlxcluster.backends.torch import lora
from mlxcluster.backends.torch.packed_linear import pack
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
        for layer in self._linears if frozen else ():
            pack(layer, tied=layer.weight.data_ptr() == embedding.data_ptr())

    def copy_weights(self, most_bytes: float) -> int:
        return 0

    def decoder(self) -> CpuDecoder | None:
        if is_llama_like(self._stage) and all(hasattr(x, "panels") for x in self._linears):
            return CpuDecoder(self._stage, self, self._linears[0].panels.kernels)
        return None

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def matrix(self, linear: Any) -> Panels:
        return linear.panels

    def rotations(self, positions: int) -> tuple[Array, Array]:
        cos, sin = self._library.model.rotary_emb(torch.zeros(()), torch.arange(positions)[None])
        half = cos.shape[-1] // 2
        return cos[0, :, :half], sin[0, :, :half]
