"""The mlx-lm side of `ModelBackend`."""

from collections.abc import Callable

from mlxcluster.arrays import Array, Backend
from mlxcluster.backends.mlx.lora import LoraLayers
from mlxcluster.backends.mlx.setup import mx
from mlxcluster.backends.mlx.weights import MlxWeights
from mlxcluster.lm.backend import ModelBackend
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import canonical
from mlxcluster.lm.weights import Wanted


def load(
    source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None
) -> ModelBackend:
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
        kind = source.model_type
        lora = LoraLayers(
            {canonical(kind, path): m for path, m in self.library.named_modules()}, kind
        )
        self.linears, self.experts, self.lora_gate = lora.linears, lora.experts, lora.gate
        self.set_lora: Callable[[str, Array, Array], None] = lora.set
