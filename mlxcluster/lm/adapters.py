"""LoRA adapters on disk.

PEFT and mlx-lm each read their own file, and their own keys of adapter_config.json, so one folder
serves both.
"""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.arrays.files import load_tensors, save_tensors
from mlxcluster.arrays.streamed import LazyTensor
from mlxcluster.errors import InputError
from mlxcluster.lm.adapter_formats import MlxFormat, Pair, PeftFormat, Promise
from mlxcluster.lm.lora_targets import Layers, is_experts
from mlxcluster.lm.lora_targets import place as place
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.side_files import save_overrides
from mlxcluster.lm.source import ADAPTER_CONFIG, QUANTIZE_KEY, ModelSource, read_json
from mlxcluster.lm.weight_mapping import Tensors, canonical, in_hub_layout, is_transposed

PEFT_FILE, MLX_FILE = PeftFormat.FILE, MlxFormat.FILE


@dataclass(frozen=True)
class Adapter:
    """Adds `scale * up @ down` to each layer that it has a pair for."""

    pairs: dict[str, Pair]  # By path: down (r, in) and up (out, r), after any axis of experts.
    rank: int
    scale: float

    def changes(self, model_type: str) -> Tensors:
        """What fusing adds to the model's weights, by their canonical names."""
        changes: Tensors = {}
        of_experts: Tensors = {}
        for path, (down, up) in self.pairs.items():
            if is_experts(path):
                of_experts |= self._changes_of_experts(path, down, up)
            elif is_transposed(model_type, f"{path}.weight"):
                changes[f"{path}.weight"] = self._product(down.T, up.T)
            else:
                changes[f"{path}.weight"] = self._product(up, down)
        return changes | in_hub_layout(model_type, of_experts, are_weights=False)

    def _changes_of_experts(self, path: str, down: Host, up: Host) -> Tensors:
        module, _, parameter = path.rpartition(".")
        names = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
        return {
            f"{module}.{e}.{name}.weight": self._product(part[e], down[e])
            for name, part in zip(names, np.split(up, len(names), 1), strict=True)
            for e in range(len(down))
        }

    def _product(self, left: Host, right: Host) -> LazyTensor:
        shape = len(left), right.shape[1]
        return LazyTensor(shape, "float32", lambda: self.scale * left @ right)


def pair_shapes(layer: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    *experts, inputs, outputs = layer
    return (*experts, rank, inputs), (*experts, outputs, rank)


def save_adapter(adapter: Adapter, source: ModelSource, layers: Layers, folder: Path) -> None:
    """`layers` are all those of the model that can take LoRA."""
    folder.mkdir()
    config: dict[str, object] = {"base_model_name_or_path": source.name}
    if source.quantize:
        config[QUANTIZE_KEY] = source.quantize
    for format in (PeftFormat(source.model_type, layers), MlxFormat(source.model_type, layers)):
        config |= format.config(Promise(adapter.rank, adapter.scale, list(adapter.pairs)))
        tensors: dict[str, Host] = {}
        for path, pair in adapter.pairs.items():
            tensors |= format.write(path, pair, adapter.pairs)
        save_tensors(folder / format.FILE, tensors)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    save_overrides(source, folder)


def load_adapter(folder: Path, source: ModelSource, layers: Layers) -> Adapter:
    """Exactly the tensors that the config promises, or an error: both libraries accept less."""
    config = read_json(folder / ADAPTER_CONFIG)
    format = (PeftFormat if (folder / PEFT_FILE).exists() else MlxFormat)(source.model_type, layers)
    file = folder / format.FILE
    if not file.exists():
        raise InputError(f"{folder} holds neither {PEFT_FILE} nor {MLX_FILE}.")
    try:
        rank, scale, paths = format.promise(config)
        if not np.isfinite(scale):
            raise ValueError(f"its scale is {scale}")
    except (KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise InputError(
            f"{folder / ADAPTER_CONFIG} is not that of a plain LoRA ({error})."
        ) from None

    def key(name: str) -> str:
        """The same with or without a multimodal layout's prefix."""
        return canonical(source.model_type, name.removeprefix(format.PREFIX))

    def take(name: str) -> Host:
        if key(name) not in tensors:
            raise InputError(
                f"{file} lacks {name}. It is incomplete, or is for a model that mlx-lm and "
                "transformers name differently: then use the --backend that trained it."
            )
        return tensors.pop(key(name)).astype(np.float32)

    tensors = {key(name): tensor for name, tensor in load_tensors(file).items()}
    pairs = {}
    for path in paths:
        may_double = isinstance(format, MlxFormat) and path.endswith("experts.gate_up_proj")
        fitting = [pair_shapes(layers[path], r) for r in (rank, 2 * rank if may_double else rank)]
        try:
            down, up = pairs[path] = format.read(path, take, paths)
            fits = (down.shape, up.shape) in fitting
        except (ValueError, IndexError):
            fits = False
        if not fits:
            raise InputError(f"{file} does not fit {source.name}: {path} has other shapes.")
    if tensors:
        raise InputError(
            f"{file} holds {min(tensors)}, which is no LoRA on a layer that this backend can adapt "
            f"in {source.name}'s blocks. Fuse it with the library that trained it."
        )
    if not pairs:
        raise InputError(f"{file} holds no LoRA on a layer of {source.name}'s blocks.")
    rank = max(down.shape[-2] for down, _ in pairs.values())
    return Adapter({path: padded(pair, rank) for path, pair in pairs.items()}, rank, scale)


def fused_tensors(files: ModelFiles, layers: Layers) -> Tensors:
    """The weights that the model's adapter changes, with the change added in float32."""
    source = files.source
    if not source.adapter:
        return {}
    changes = load_adapter(source.adapter, source, layers).changes(source.model_type)
    if unplaced := changes.keys() - files.tensors.keys():
        raise InputError(
            f"{source.adapter} cannot be fused, since {source.name} stores no {min(unplaced)}. "
            "Use the adapter as it is."
        )

    @functools.lru_cache(maxsize=1)  # A quantizer asks again for each run of rows.
    def fuse(name: str) -> Host:
        weight = files.read(name)
        weight += changes[name].read()
        return weight

    return {
        name: LazyTensor(files.tensors[name].shape, "float32", functools.partial(fuse, name))
        for name in changes
    }


def padded(pair: Pair, rank: int) -> Pair:
    down, up = pair
    experts, ranks = [(0, 0)] * (down.ndim - 2), (0, rank - down.shape[-2])
    return np.pad(down, [*experts, ranks, (0, 0)]), np.pad(up, [*experts, (0, 0), ranks])
