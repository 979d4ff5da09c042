"""The local files that a command's settings name, for the nodes that join it."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.data.locate import table_files
from mlxcluster.data.source import SourceSettings, path_and_config
from mlxcluster.errors import InputError
from mlxcluster.lm.shards import OUTLINES, Shard, outlines_for_peers, shards_in
from mlxcluster.lm.side_files import is_of_a_model
from mlxcluster.lm.source import ADAPTER_CONFIG, SIDE_FILES, read_json
from mlxcluster.paths import expanded, spelling
from mlxcluster.settings import options
from mlxcluster.training.checkpoints import (
    MANIFEST,
    find_checkpoint,
    listed_files,
    saved_steps,
    trained_with,
)

_FILES = ("config", "criteria", "summaries", "chat_template")
_MODELS = ("model", "model_name", "checkpoint_dir", "resume_checkpoint", "judge_model", "teacher")
_CODE = ("reward", "tools", "environment")
_NEVER_ON_THE_HUB = ("checkpoint_dir", "criteria", "summaries", *_CODE)
_MODEL_FILES = (*SIDE_FILES, "*.safetensors", "adapters/*")


def pack(
    values: Mapping[str, Any],
    bundle: FileBundle | None = None,
    data_files: Callable[[SourceSettings], list[Path]] = table_files,
) -> FileBundle:
    """Bundle the local files. Hub models and data sets are left for each node to download."""
    bundle = bundle or FileBundle()
    for name, value in values.items():
        for text in filter(None, value if isinstance(value, list | tuple) else [value]):
            kind, typed = _kind_and_path(name, str(text))
            if not typed or spelling(typed) in bundle.copies:
                continue
            path = expanded(typed)
            if name == "data" and os.path.isdir(path):  # noqa: PTH112
                bundle.add(typed, path, data_files(SourceSettings(**_source(values))))
            elif os.path.exists(path):  # noqa: PTH110  (Path's raises for a name that is too long)
                _add(bundle, kind, typed, path, values)
            elif kind in _NEVER_ON_THE_HUB:
                raise InputError(f"--{name.replace('_', '-')} {typed} does not exist.")
    return bundle


def _source(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide which files are read. An evaluation falls back on its run's."""
    checkpoint, data = values.get("checkpoint_dir"), values.get("data")
    trained = trained_with(Path(checkpoint)) if checkpoint else {}
    if data and not _is_trained_on(data, trained):
        trained = {}
    return {name: values.get(name) or trained.get(name) for name in options(SourceSettings)}


def _kind_and_path(name: str, text: str) -> tuple[str, str | None]:
    """A reward model is sent as any model is, once its weight and its steps are cut off."""
    path = _path_in(name, text)
    if name == "reward" and not path and re.search(r"[/\\]", text):
        return "model", re.sub(r"(:[-+.\deE]+)?(@\d*-\d*)?$", "", text.strip())
    return name, path


def _path_in(name: str, text: str) -> str | None:
    if name == "environment":
        text = re.sub(r"^[^=/\\:]+=", "", text)
    if name in (*_CODE, "model") and (code := re.match(r".+\.py(?=:|$)", text, re.IGNORECASE)):
        return code[0]
    if name == "judge_model":
        return text[len("local:") :] if text.lower().startswith("local:") else None
    if name == "data":
        return path_and_config(text)[0]
    return text if name in (*_FILES, *_MODELS) else None


def _add(bundle: FileBundle, name: str, typed: str, path: Path, given: Mapping[str, Any]) -> None:
    if name in _CODE or (name == "model" and path.suffix.lower() == ".py"):
        bundle.add_module(typed, path)
    elif path.is_file():
        bundle.add(typed, path)
        if name == "config":
            bundle.config = bundle.copies[spelling(typed)]
    elif name in _MODELS:
        _add_model(bundle, typed, path)
        if name == "checkpoint_dir":  # What an evaluation falls back on.
            trained = trained_with(path)
            unset = [key for key in ("data", *_CODE) if key in given and not given[key]]
            judge = ["judge_model"] if "reward" in given else []  # It may have to be split.
            fallback = {key: trained.get(key) for key in ("model", *unset, *judge)}
            pack(_source(given) | {"data": None} | fallback, bundle)
            # If --data is what it was trained on, a node that joins must be able to tell.
            if given.get("data") and _is_trained_on(given["data"], trained):
                pack(_source(given) | {"data": trained["data"]}, bundle)


def _is_trained_on(data: str, trained: Mapping[str, Any]) -> bool:
    return Path(trained.get("data") or "") == Path(data).resolve()


def _add_model(bundle: FileBundle, typed: str, path: Path) -> None:
    is_part = path.name == "adapters" and (path.parent / MANIFEST).exists()
    folder = find_checkpoint(path).path if saved_steps(path) else path.parent if is_part else path
    files = _model_files(folder, bundle)
    shards = _shards_to_hold_back(folder)
    bundle.add(typed, folder, [x for x in files if x not in {shard.path for shard in shards}])
    if shards:
        place = bundle.copies[spelling(typed)]
        model_type = read_json(folder / "config.json").get("model_type", "")
        bundle.texts[f"{place}/{OUTLINES}"] = outlines_for_peers(shards, model_type)
        bundle.on_demand |= {f"{place}/{x.path.name}": (x.path, x.sha256) for x in shards}
    bundle.manifests.add(f"{bundle.copies[spelling(typed)]}/{MANIFEST}")
    bundle.copies[spelling(typed)] += "/adapters" * is_part
    bundle.prunable.update(files if (folder / MANIFEST).exists() else ())
    for config in (file for file in files if file.name == ADAPTER_CONFIG):
        about = read_json(config)
        pack({"model": about.get("base_model_name_or_path") or about.get("model")}, bundle)


def _shards_to_hold_back(folder: Path) -> list[Shard]:
    """Every rank needs a model's only shard, and all of a checkpoint, which may also be pruned."""
    is_model = (folder / "config.json").exists() and not (folder / MANIFEST).exists()
    shards = shards_in(folder) if is_model else []
    return shards if len(shards) > 1 else []


def _model_files(folder: Path, bundle: FileBundle) -> list[Path]:
    """A model's files. Those that may not belong to it are subject to the ignore rules."""
    found = (file for pattern in _MODEL_FILES for file in folder.glob(pattern))
    saved, selection = [folder / name for name in listed_files(folder)], bundle.data_in(folder)
    return [
        file
        for file in found
        if file.is_file() and not file.name.startswith(".")
        if file in saved
        or is_of_a_model(file)
        or selection.takes_data(selection.folder / file.relative_to(folder))
    ]
