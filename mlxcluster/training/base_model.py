"""Keeps an adapter's reference to a local base model valid, as its path differs by machine."""

from pathlib import Path

from mlxcluster import disk
from mlxcluster.arrays.files import sha256_of
from mlxcluster.lm.source import ADAPTER_CONFIG, read_json
from mlxcluster.paths import user_path
from mlxcluster.training.checkpoints import MANIFEST

_BASE = "base_model_name_or_path"


def local_base(model: str, *, as_sent: bool = False) -> Path | None:
    """The local folder of that model, or of that adapter's base. None for a model on the hub.

    With `as_sent`, the copy that a joining node was sent, whatever is at the first node's path.
    """
    if config := _adapter_config(Path(model)):
        about = read_json(config)
        model = about.get(_BASE) or about.get("model") or ""
        model = str(user_path(model)) if model and as_sent else model
    return Path(model).resolve() if model and Path(model).is_dir() else None


def name_base(folder: Path, base: Path | None) -> None:
    """Set the base model's path in the folder's adapter config, if it has one."""
    if not base or not (config := _adapter_config(folder)):
        return
    disk.write_json(config, read_json(config) | {_BASE: str(base)}, indent=2)
    # Update the manifest's hash too, or the checkpoint would count as damaged.
    if config.parent.name == "adapters" and (manifest := config.parents[1] / MANIFEST).exists():
        content = read_json(manifest)
        content["files"][f"adapters/{ADAPTER_CONFIG}"] = sha256_of(config)
        disk.write_json(manifest, content, indent=2)


def _adapter_config(folder: Path) -> Path | None:
    paths = (folder / ADAPTER_CONFIG, folder / "adapters" / ADAPTER_CONFIG)
    return next((path for path in paths if path.is_file()), None)
