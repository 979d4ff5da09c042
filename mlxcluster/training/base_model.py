"""An adapter names its base model, and a local one lies at another path on each machine."""

import json
from pathlib import Path

from mlxcluster import disk
from mlxcluster.lm.source import ADAPTER_CONFIG, read_json
from mlxcluster.paths import user_path

_BASE = "base_model_name_or_path"


def local_base(model: str) -> Path | None:
    """The folder that is that model, or that it is an adapter of. None for one on the hub."""
    if config := _adapter_config(Path(model)):
        about = read_json(config)
        model = about.get(_BASE) or about.get("model") or ""
        model = model if Path(model).is_dir() else str(user_path(model))
    return Path(model).resolve() if model and Path(model).is_dir() else None


def name_base(folder: Path, base: Path | None) -> None:
    """In the adapter that the folder holds, if it holds one."""
    if base and (config := _adapter_config(folder)):
        text = json.dumps(read_json(config) | {_BASE: str(base)}, indent=2)
        with disk.replacing(config) as draft:
            draft.write_text(text, encoding="utf-8")


def _adapter_config(folder: Path) -> Path | None:
    paths = (folder / ADAPTER_CONFIG, folder / "adapters" / ADAPTER_CONFIG)
    return next((path for path in paths if path.is_file()), None)
