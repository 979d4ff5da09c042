"""The local files that a command's settings name, for the nodes that join it."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.data.locate import locate
from mlxcluster.errors import InputError
from mlxcluster.lm.source import ADAPTER_CONFIG, read_json
from mlxcluster.paths import spelling
from mlxcluster.training.checkpoints import find_checkpoint, saved_steps, trained_with

_FILES = ("config", "criteria", "summaries")
_MODELS = ("model", "model_name", "checkpoint_dir", "resume_checkpoint", "judge_model")
_MODEL_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".jinja", ".tiktoken")


def pack(values: Mapping[str, Any], parcel: Parcel | None = None) -> Parcel:
    """Hub models and data sets are left for each node to download."""
    parcel = parcel or Parcel()
    for name, value in values.items():
        for text in filter(None, value if isinstance(value, list | tuple) else [value]):
            typed = _path_in(name, str(text))
            if not typed or spelling(typed) in parcel.copies:
                continue
            with contextlib.suppress(OSError, RuntimeError):  # Not a path at all.
                if (path := Path(typed).expanduser()).exists():
                    _add(parcel, name, typed, path)
    return parcel


def _path_in(name: str, text: str) -> str | None:
    if name == "reward":
        return found[0] if (found := re.match(r".+\.py(?=:|$)", text, re.IGNORECASE)) else None
    if name == "judge_model":
        return text[len("local:") :] if text.startswith("local:") else None
    return text if name in (*_FILES, *_MODELS, "data") else None


def _add(parcel: Parcel, name: str, typed: str, path: Path) -> None:
    if name == "reward":
        parcel.add_module(typed, path)
    elif path.is_file():
        parcel.add(typed, path)
    elif name == "data":
        parcel.add(typed, path, itertools.chain(*locate(typed).values()))
    elif name in _MODELS:
        folder = find_checkpoint(path).path if saved_steps(path) else path
        files = [*folder.glob("*"), *folder.glob("adapters/*")]
        parcel.add(typed, folder, [f for f in files if f.suffix in _MODEL_SUFFIXES and f.is_file()])
        for config in (file for file in files if file.name == ADAPTER_CONFIG):
            about = read_json(config)
            pack({"model": about.get("base_model_name_or_path") or about.get("model")}, parcel)
        with contextlib.suppress(InputError):
            trained = trained_with(folder) if name == "checkpoint_dir" else {}
            pack({key: trained.get(key) for key in ("model", "data", "reward")}, parcel)
