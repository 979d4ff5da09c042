"""The transformers side of `ModelBackend`."""

from collections.abc import Callable

import torch

from mlxcluster.arrays import Array, Backend
from mlxcluster.backends.torch.lora import LoraLayers
from mlxcluster.backends.torch.weights import TorchWeights
from mlxcluster.lm.backend import ModelBackend
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import canonical
from mlxcluster.lm.weights import Wanted


def load(
    source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None
) -> ModelBackend:
    return TorchModel(source, xp, dtype, only=only)


def free_device_bytes(xp: Backend) -> int | None:
    if xp.device.startswith("cuda"):
        return torch.cuda.mem_get_info(xp.device)[0]
    return torch.mps.recommended_max_memory() if xp.device.startswith("mps") else None


class TorchModel(TorchWeights):
    def __init__(
        self, source: ModelSource, xp: Backend, dtype: str, *, only: Wanted | None
    ) -> None:
        super().__init__(source, xp, dtype, only=only)
        modules = self.library.named_modules()
        lora = LoraLayers({canonical(source.model_type, path): m for path, m in modules})
        self.linears, self.experts, self.lora_gate = lora.linears, lora.experts, lora.gate
        self.set_lora: Callable[[str, Array, Array], None] = lora.set
