"""A model folder to ship: one that mlx-lm and transformers each load without our help."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from mlxcluster import disk
from mlxcluster.arrays.streamed import LazyTensor, lazy_tensors, save_streamed
from mlxcluster.lm.model_config import config_for_both
from mlxcluster.lm.model_files import WEIGHTS_FILE, ModelFiles
from mlxcluster.lm.shards import INDEX
from mlxcluster.lm.side_files import save_side_files
from mlxcluster.lm.weight_mapping import Tensors

log = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9


def export_folder(
    files: ModelFiles, weights: Collection[str], changed: Tensors, folder: Path, dtype: str
) -> None:
    """The `weights` are written in `dtype`. All else, such as a vision tower, is copied."""
    if files.source.model_type in ("gemma3", "gemma4") and _is_text_only(files):
        log.warning(f"Only {files.source.name}'s text model is exported.")
        files = _text_model(files)
    by_key = {
        files.keys[name]: LazyTensor(x.shape, dtype if name in weights else x.dtype, x.read)
        for name, x in (files.tensors | changed).items()
    }
    save_side_files(files.source, folder, dtype)
    if files.source.model_type == "gpt_oss":
        _store_experts_twice(folder, by_key)
    else:
        save_sharded(folder, by_key)


def save_sharded(folder: Path, tensors: Tensors, format: str = "pt") -> None:
    """In one file, or in several with an index, as the libraries do."""
    if sum(tensor.nbytes for tensor in tensors.values()) <= SHARD_BYTES:
        _save(folder / WEIGHTS_FILE, tensors, format)
    else:
        _save_index(folder, _save_shards(folder, "model", tensors, format), tensors)


def _save_shards(folder: Path, stem: str, tensors: Tensors, format: str = "pt") -> dict[str, str]:
    """Gives each tensor's file."""
    shards, room = list[Tensors](), -1
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= tensor.nbytes
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        _save(folder / file, shard, format)
        files |= dict.fromkeys(shard, file)
    return files


def _save_index(folder: Path, files: dict[str, str], tensors: Tensors) -> None:
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    disk.write_json(folder / INDEX, {"metadata": metadata, "weight_map": files}, indent=2)


def _save(path: Path, tensors: Tensors, format: str) -> None:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    save_streamed(path, shapes, tensors.__getitem__, lambda name: tensors[name].dtype, format)


def _is_text_only(files: ModelFiles) -> bool:
    """mlx-lm drops the other towers, which transformers would then make up."""
    return all("language_model." in key or name == files.head for name, key in files.keys.items())


def _text_model(files: ModelFiles) -> ModelFiles:
    whole = config_for_both(files.source.config)
    ids = {key: whole[key] for key in ("bos_token_id", "eos_token_id") if key in whole}
    architectures = [f"{files.source.model_type.title()}ForCausalLM"]
    config = whole["text_config"] | ids | {"architectures": architectures}
    return ModelFiles(replace(files.source, config=config), files.tensors)


def _store_experts_twice(folder: Path, tensors: Tensors) -> None:
    """No one layout of gpt-oss's unquantized experts loads in both libraries.

    transformers reads the files that the index lists, and mlx-lm those named model*.safetensors.
    """
    experts = {name: x for name, x in tensors.items() if ".experts." in name}
    shared = {name: x for name, x in tensors.items() if name not in experts}
    files = _save_shards(folder, "experts", experts)
    for file in set(files.values()):
        experts |= lazy_tensors(folder / file)
    _save_shards(folder, "model-experts", _for_mlx(experts))
    _save_index(folder, files | _save_shards(folder, "model", shared), tensors)


def _for_mlx(experts: Tensors) -> Tensors:
    tensors = {}
    for stored, stack in experts.items():
        if stored.endswith("_bias"):
            name, tensor = stored.removesuffix("_bias") + ".bias", stack
        else:
            name, tensor = f"{stored}.weight", stack.view(lambda x: x.swapaxes(1, 2))
        if "gate_up" in name:
            tensors[name.replace("gate_up", "gate")] = tensor.view(lambda x: x[:, ::2])
            tensors[name.replace("gate_up", "up")] = tensor.view(lambda x: x[:, 1::2])
        else:
            tensors[name] = tensor
    return tensors
