"""Migrates the settings that an earlier release stored to their present equivalents."""

from pathlib import Path
from typing import Any

from mlxcluster.data.listing import may_be_data
from mlxcluster.data.naming import split_of
from mlxcluster.lm.lora_targets import NOT_PORTABLE
from mlxcluster.lm.source import ADAPTER_CONFIG, read_json
from mlxcluster.paths import user_path

# Release 0.1 read the files of one format, the earliest of these that a split had.
_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_USUAL_SUBSETS = (".", "data", "default", "main")


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """A run of `grpo` or `sft` keeps its rules for rows, and the files that it read."""
    if "system_prompt" not in settings or "data_rules" in settings:
        return settings
    folder = user_path(settings["data"]) if settings["data"] else None
    return settings | {"data_rules": 1} | (_splits_in(folder) if folder else {})


def lora_targets(settings: dict[str, Any], checkpoint: Path) -> dict[str, list[str]]:
    """Release 0.1 had no --lora-targets. Its LoRA also covered layers that are not portable."""
    if not settings.get("lora_rank") or "lora_targets" in settings:
        return {}
    names = read_json(checkpoint / "adapters" / ADAPTER_CONFIG)["target_modules"]
    needs_names = any(name.endswith(NOT_PORTABLE) for name in names)
    return {"lora_targets": sorted(names) if needs_names else []}


def _splits_in(folder: Path) -> dict[str, str]:
    """Name each split's files, if the folder's other tables would now make them ambiguous."""
    subsets: dict[str, dict[str | None, list[Path]]] = {}
    files = (file for depth in ("*", "*/*", "*/*/*") for file in folder.glob(depth))
    for name in sorted(file.relative_to(folder) for file in files):
        if name.suffix.lower() in _SUFFIXES and may_be_data(name):
            by_folder = split_of(name.parent.name)
            subset = (name.parent.parent if by_folder else name.parent).as_posix()
            split = by_folder or split_of(name.stem)
            subsets.setdefault(subset, {}).setdefault(split, []).append(name)
    trainable = [
        subset for subset in (*_USUAL_SUBSETS, *subsets) if "train" in subsets.get(subset, ())
    ]
    found = subsets[trainable[0]] if trainable else {}
    splits = {split: files for split, files in found.items() if split}
    if sum(len(names) for each in subsets.values() for names in each.values()) == len(splits):
        return {}
    return {f"{split}_split": "+".join(_of_one_format(files)) for split, files in splits.items()}


def _of_one_format(files: list[Path]) -> list[str]:
    suffix = min((file.suffix.lower() for file in files), key=_SUFFIXES.index)
    return [file.as_posix() for file in files if file.suffix.lower() == suffix]
