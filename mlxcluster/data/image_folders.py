"""Image files in a folder for each class, perhaps under train and validation or test folders."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from mlxcluster.data.choice import choose_folders
from mlxcluster.data.labelled import Labelled, Picture
from mlxcluster.data.naming import split_of
from mlxcluster.data.source import LONE, SplitSettings
from mlxcluster.errors import InputError

log = logging.getLogger(__name__)

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".pgm",
    ".ppm",
)
UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".dng", ".svg")


def choose(files: Sequence[Path]) -> list[Path]:
    if unread := [file for file in files if file.suffix.lower() in UNREAD_SUFFIXES]:
        log.warning(
            f"Images in a format that is not read are skipped: {len(unread)}, the first "
            f"{unread[0]}. Convert them to JPEG or PNG."
        )
    return [file for file in files if file.suffix.lower() in SUFFIXES]


def read(source: SplitSettings, files: Sequence[Path]) -> dict[str, Labelled]:
    root = _root(files)
    # macOS and Linux normalize accents in file names differently.
    paths = {
        tuple(unicodedata.normalize("NFC", part) for part in file.relative_to(root).parts): file
        for file in files
        if file.is_relative_to(root)
    }
    tops = sorted({parts[0] for parts in paths if len(parts) > 1})
    is_split = bool(source.named_splits()) or _name_splits(tops)
    split_by_top = choose_folders(source, tops) if is_split else dict.fromkeys(tops, LONE)
    pictures: dict[str, list[Picture]] = {}
    labels: dict[str, list[str]] = {}
    loose = len(files) - len(paths)
    for parts, file in sorted(paths.items()):
        if len(parts) <= 1 + is_split:
            loose += 1
        elif split := split_by_top.get(parts[0]):
            identity = f"{'/'.join(parts[is_split:])} {file.stat().st_size}"
            picture = Picture(str(file), file, identity.encode(errors="replace"))
            pictures.setdefault(split, []).append(picture)
            labels.setdefault(split, []).append(parts[is_split])
    if not pictures or ("train" in split_by_top.values() and "train" not in pictures):
        raise InputError(
            f"The images in {root} have no labels. Put those of each class in a folder that is "
            "named for it. There must be at least two."
        )
    if loose:
        log.warning(f"Images that are in no class's folder are skipped: {loose} in {root}.")
    return {split: Labelled(pictures[split], labels[split]) for split in pictures}


def _name_splits(folders: Sequence[str]) -> bool:
    """Whether the folders are splits. `train` may be a class of vehicle, but not beside `test`."""
    splits = set(map(split_of, folders))
    return splits == {"train"} or len(splits - {None}) > 1


def _root(files: Sequence[Path]) -> Path:
    """The data's root, below any wrapper folders of an archive and cover pictures in those."""
    folders = {file.parent for file in files}
    outermost = Path(os.path.commonpath(folders))
    return Path(os.path.commonpath(folders - {outermost} or folders))
