"""The settings that an earlier release stored, as those that mean the same today."""

import re
from pathlib import Path
from typing import Any

from mlxcluster.paths import user_path

# Release 0.1 read the files of one format, the earliest of these that a split had.
_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """A run of `grpo` or `sft` keeps its rules for rows, and the files that it read."""
    if "system_prompt" not in settings or "data_rules" in settings:
        return settings
    folder = user_path(settings["data"]) if settings["data"] else None
    return settings | {"data_rules": 1} | (_splits_in(folder) if folder else {})


def _splits_in(folder: Path) -> dict[str, str]:
    """By name, where the folder has other tables too, which would now be a matter of doubt."""
    found: dict[str | None, list[Path]] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        name = file.relative_to(folder)
        is_hidden = any(part.startswith((".", "~$", "__")) for part in name.parts)
        if name.suffix.lower() in _SUFFIXES and not is_hidden:
            # Where a subfolder names no split, it is another subset.
            split = _split_of(name.parts[0] if len(name.parts) > 1 else name.stem)
            found.setdefault(split, []).append(name)
    splits = {split: files for split, files in found.items() if split}
    if "train" not in splits or sum(map(len, found.values())) == len(splits):
        return {}
    return {f"{split}_split": "+".join(_of_one_format(files)) for split, files in splits.items()}


def _split_of(name: str) -> str | None:
    words = re.split(r"[^a-z]+", name.lower())
    return next((_SPLITS[word] for word in words if word in _SPLITS), None)


def _of_one_format(files: list[Path]) -> list[str]:
    suffix = min((file.suffix.lower() for file in files), key=_SUFFIXES.index)
    return [file.as_posix() for file in files if file.suffix.lower() == suffix]
