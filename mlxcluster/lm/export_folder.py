"""A model folder to ship: one that mlx-lm and transformers each load without our help."""

import json
import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from mlxcluster.arrays import Host
from mlxcluster.arrays.streamed import lazy_tensors, save_streamed
from mlxcluster.lm.model_config import config_for_both
from mlxcluster.lm.model_files import WEIGHTS_FILE, ModelFiles
from mlxcluster.lm.weight_mapping import Tensors

log = logging.getLogger(__name__)


def export_folder(
    files: ModelFiles,
    names: Collection[str],
    fetch: Callable[[str], Host],
    folder: Path,
    dtype: str,
) -> None:
    """As `ModelFiles.save`, but for the few models that would then load in one library only."""
    if files.source.model_type in ("gemma3", "gemma4") and _is_text_only(files):
        log.warning(f"Only {files.source.name}'s text model is exported.")
        files = _text_model(files)
    files.save(names, fetch, folder, dtype)
    if files.source.model_type == "gpt_oss":
        _store_experts_twice(folder)


def _is_text_only(files: ModelFiles) -> bool:
    """mlx-lm drops the other towers, which transformers would then make up."""
    return all("language_model." in key or name == files.head for name, key in files.keys.items())


def _text_model(files: ModelFiles) -> ModelFiles:
    whole = config_for_both(files.source.config)
    ids = {key: whole[key] for key in ("bos_token_id", "eos_token_id") if key in whole}
    architectures = [f"{files.source.model_type.title()}ForCausalLM"]
    config = whole["text_config"] | ids | {"architectures": architectures}
    return ModelFiles(replace(files.source, config=config), files.tensors)


def _store_experts_twice(folder: Path) -> None:
    """No one layout of gpt-oss's unquantized experts loads in both libraries.

    transformers reads the files that the index lists, and mlx-lm those named model*.safetensors.
    """
    shared = lazy_tensors(folder / WEIGHTS_FILE)
    experts = {name: shared.pop(name) for name in list(shared) if ".experts." in name}
    listed = {"model-shared.safetensors": shared, "experts.safetensors": experts}
    for file, tensors in (listed | {"model-experts.safetensors": _for_mlx(experts)}).items():
        _save(folder / file, tensors)
    index = {name: file for file, tensors in listed.items() for name in tensors}
    text = json.dumps({"metadata": {}, "weight_map": index}, indent=2)
    (folder / f"{WEIGHTS_FILE}.index.json").write_text(text, encoding="utf-8")
    (folder / WEIGHTS_FILE).unlink()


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


def _save(path: Path, tensors: Tensors) -> None:
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    save_streamed(path, shapes, lambda name: tensors[name].read(), lambda name: tensors[name].dtype)
