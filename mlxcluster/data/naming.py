"""Infers from file names which files are shards of one table, and which split that is.

Nothing here touches a disk, so a folder and a hub's listing follow the same rules.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from mlxcluster.text import plain_name

ROOT = PurePosixPath()

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORD = re.compile(r"[a-z]+|\d+")
_SHARD = re.compile(
    r"""(?P<name>.*?) [-_. ]* ((part|shard|chunk|batch)[-_. ]?)?
    (?<!\d) (?<![-_. ]v) (?<!^v) (?P<number>\d+)  # train_v2 is a version.
    ([-_]of[-_](?P<total>\d+) (-[0-9a-f]{8,})?)?
    (\.(snappy|zstd|gz|gzip))?""",
    re.VERBOSE | re.IGNORECASE,
)
_SPARK_SHARD = re.compile(r"part-(r-)?\d{5}-.*[0-9a-f]{12}.*")


@dataclass(frozen=True)
class Part:
    """Files that are one table: a lone file, its shards, a split's folder, or a card's split."""

    name: str
    files: tuple[PurePosixPath, ...]
    subset: PurePosixPath = ROOT  # The folder that holds it and its sibling splits.

    @property
    def splits(self) -> set[str]:
        return splits_in(self.name)

    @property
    def variant(self) -> tuple[str, ...]:
        """The name without its split: what train_sft and test_sft have in common."""
        return tuple(word for word in _WORD.findall(self.name.lower()) if word not in _SPLIT_WORDS)


def split_of(name: str) -> str | None:
    """The first split that a name mentions."""
    return next(filter(None, map(_SPLIT_WORDS.get, _WORD.findall(name.lower()))), None)


def splits_in(name: str) -> set[str]:
    return set(filter(None, map(_SPLIT_WORDS.get, _WORD.findall(name.lower()))))


def is_split_word(name: str) -> bool:
    return name.lower() in _SPLIT_WORDS


def stem_of(file: PurePosixPath) -> str:
    return plain_name(file).stem


def parts_of(files: Sequence[PurePosixPath]) -> list[Part]:
    """Group files into tables. Files that do not clearly belong together stay separate."""
    split_folders = _split_folders(files)
    in_folders: dict[PurePosixPath, list[PurePosixPath]] = defaultdict(list)
    by_name: dict[PurePosixPath, list[PurePosixPath]] = defaultdict(list)
    for file in files:
        if folder := next((x for x in reversed(file.parents) if x in split_folders), None):
            in_folders[folder].append(file)
        else:
            by_name[file.parent / _table_name(file)].append(file)

    parts: list[Part] = []
    for folder, group in in_folders.items():
        parts += _group(folder, group, together=_is_one_split(folder, group))
    for name, group in by_name.items():
        parts += _group(name, group, together=len(group) == 1 or _are_shards(group))
    return parts


def _group(name: PurePosixPath, files: list[PurePosixPath], *, together: bool) -> Iterator[Part]:
    if together:
        yield Part(name.name, tuple(files), name.parent)
    else:
        for file in files:
            yield Part(str(file.relative_to(name.parent)), (file,), name.parent)


def _split_folders(files: Iterable[PurePosixPath]) -> set[PurePosixPath]:
    """Folders that are one split: train_sft/, but not one with train.csv and test.csv in it."""
    folders, mixed = set(), set()
    for file in files:
        for folder in file.parents:
            if len(splits := splits_in(folder.name)) != 1:
                continue
            folders.add(folder)
            inside = splits_in(str(file.relative_to(folder)))
            if inside - splits and not is_split_word(folder.name):
                mixed.add(folder)
    return folders - mixed


def _is_one_split(folder: PurePosixPath, files: Sequence[PurePosixPath]) -> bool:
    """False with a test.csv in train/, or with one table in two formats."""
    words = [stem_of(file) for file in files if is_split_word(stem_of(file))]
    has_another = any(split_of(word) != split_of(folder.name) for word in words)
    tables = {file.parent / stem_of(file) for file in files}
    return not has_another and len(tables) == len(files)


def _table_name(file: PurePosixPath) -> str:
    """The file's name without its shard number."""
    stem = stem_of(file)
    if _SPARK_SHARD.fullmatch(stem):
        return "part"
    shard = _SHARD.fullmatch(stem)
    return (shard["name"].strip(".") or "part") if shard else stem


def _are_shards(files: Sequence[PurePosixPath]) -> bool:
    """Whether the files are numbered in sequence. train_100 and train_500 are sizes instead."""
    stems = [stem_of(file) for file in files]
    if all(map(_SPARK_SHARD.fullmatch, stems)):  # Each write that appends counts from 0 again.
        return len(set(stems)) == len(files)
    shards = [shard for shard in map(_SHARD.fullmatch, stems) if shard]
    numbers = {int(shard["number"]) for shard in shards}
    if len(numbers) < len(files) or len({shard["total"] for shard in shards}) > 1:
        return False
    is_padded = any(shard["number"].startswith("0") for shard in shards)
    return is_padded or min(numbers) == 1 or max(numbers) - min(numbers) < len(numbers)
