"""Folders that the datasets library's `save_to_disk` wrote: Arrow files and their metadata."""

import json
import logging
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from mlxcluster.data.choice import Choice, choose_declared, warn_of_unread
from mlxcluster.data.listing import listed
from mlxcluster.data.naming import Part
from mlxcluster.data.source import SplitSettings
from mlxcluster.errors import InputError, first_line
from mlxcluster.text import read_text

log = logging.getLogger(__name__)

SPLITS_RECORD = "dataset_dict.json"
SHARDS_RECORDS = ("state.json", "dataset_info.json")


def _is_saved(folder: Path) -> bool:
    """Whether it holds one Dataset, as does each split's folder in a DatasetDict."""
    return all((folder / name).is_file() for name in SHARDS_RECORDS)


def without_stale_shards(folder: Path, names: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    """Without the old shards that remain when a data set is saved over another."""
    arrow_files = [name for name in names if name.suffix == ".arrow"]
    stale = []
    for parent in dict.fromkeys(name.parent for name in arrow_files):
        if _is_saved(folder / parent):
            shards = _shards(folder / parent)
            stale += [x for x in arrow_files if x.parent == parent and x.name not in shards]
    if stale:
        log.warning(f"Shards of an earlier save in {folder} that are not read: {listed(stale)}.")
    return [name for name in names if name not in stale]


def choose_saved(
    source: SplitSettings, record: Path, names: Sequence[PurePosixPath], suffixes: Collection[str]
) -> Choice:
    """Choose among the splits of a DatasetDict."""
    try:
        splits = [str(split) for split in json.loads(read_text(record))["splits"]]
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(record, error) from error
    shards = [name for name in names if name.suffix == ".arrow" and str(name.parent) in splits]
    parts = [Part(split, tuple(x for x in shards if str(x.parent) == split)) for split in splits]
    choice = choose_declared(source, parts, suffixes)
    others = [name for name in names if name not in shards]
    warn_of_unread(source, others, choice)
    return choice


def _shards(folder: Path) -> set[str]:
    import datasets  # Slow to import, and most runs never need it.

    try:
        saved = datasets.Dataset.load_from_disk(str(folder), keep_in_memory=False)
    except Exception as error:  # The library passes on whatever JSON and Arrow raise.
        raise _damaged(folder, error) from error
    return {Path(file["filename"]).name for file in saved.cache_files}


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged: {first_line(error)}. Save or copy the data set again.")
