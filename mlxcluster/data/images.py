"""Labelled images in two splits, from whichever kind of files `--data` holds."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data import cifar, idx, image_folders, image_tables, pixels
from mlxcluster.data.labelled import ImageShape, Labelled, Picture
from mlxcluster.data.listing import files_under
from mlxcluster.data.locate import locate, table_files, tenth_of
from mlxcluster.data.rows import spread
from mlxcluster.data.source import SplitSettings
from mlxcluster.data.tables import MAX_FILE_BYTES
from mlxcluster.errors import InputError
from mlxcluster.paths import user_path

SAMPLE_IMAGES = 1000
Reader = Callable[[Sequence[Path]], dict[str, Labelled]]


@dataclass(frozen=True)
class Images:
    pictures: Host | Sequence[Picture]  # Decoded already, if they fit in memory.
    labels: Host
    shape: ImageShape

    def __len__(self) -> int:
        return len(self.labels)

    def pixels(self, rows: Sequence[int]) -> Host:
        return pixels.decode(_select(self.pictures, rows), self.shape)


@dataclass(frozen=True)
class ImageSet:
    classes: list[str]
    train: Images
    held_out: Images
    fingerprint: str


def load_images(
    source: SplitSettings,
    *,
    side: int | None = None,
    shape: ImageShape | None = None,
    label_column: str | None = None,
) -> ImageSet:
    """Load the images at `shape`, or as squares of `side`, or else in a shape that suits them."""
    data = source.data or ""
    try:
        read, files = _find(source)
        if read:
            splits = read(files)
        else:
            splits = image_tables.read(locate(source, into_memory=True), label_column)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror or error}.") from error
    train, held_out = _two_splits(data, splits)
    classes, train_labels, held_out_labels = _number(data, train, held_out)
    if shape is None:
        sample = _select(train.pictures, spread(len(train.labels), SAMPLE_IMAGES))
        shape = pixels.natural_shape(sample)
        shape = shape._replace(height=side, width=side) if side else shape

    digest = hashlib.sha256(json.dumps([classes, shape, train_labels.tolist()]).encode())
    for identity in _identities(train):
        digest.update(identity)
    fits = (len(train.labels) + len(held_out.labels)) * np.prod(shape) <= MAX_FILE_BYTES
    both = [
        Images(pixels.decode(split.pictures, shape) if fits else split.pictures, labels, shape)
        for split, labels in ((train, train_labels), (held_out, held_out_labels))
    ]
    return ImageSet(classes, both[0], both[1], digest.hexdigest()[:16])


def image_files(source: SplitSettings) -> list[Path]:
    """The files that `load_images` reads."""
    return _find(source)[1] or table_files(source)


def holds_images(data: str) -> bool:
    try:
        source = SplitSettings(data=data)
        read, _ = _find(source)
        if read:
            return True
        first_split = next(iter(locate(source, into_memory=True).values()))
        return image_tables.has_images(first_split[0])
    except InputError:
        return False


def _find(source: SplitSettings) -> tuple[Reader | None, list[Path]]:
    """The files and their reader, which is None for a table or a hub data set."""
    data = source.data or ""
    path = user_path(data)
    is_table = path.suffix.lower() in image_tables.SUFFIXES
    if path.is_file() and not is_table:
        raise InputError(f"--data {data} is one file. Unpack it if need be, and pass the folder.")
    if not data or not path.is_dir():
        return None, []
    files = files_under(path)
    for kind in (idx, cifar):
        if chosen := kind.choose(files):
            source.refuse_named_splits("has fixed splits")
            return kind.read, chosen
    if any(file.suffix.lower() in image_tables.SUFFIXES for file in files):
        return None, []
    if chosen := image_folders.choose(files):
        return partial(image_folders.read, source), chosen
    raise InputError(
        f"{data} holds no IDX, CIFAR, image or Parquet files. Unpack any archive in it, or pass "
        "another folder."
    )


def _two_splits(data: str, splits: dict[str, Labelled]) -> tuple[Labelled, Labelled]:
    """If there is one split, hold out a tenth, by each image's hash and not by the seed."""
    splits = {name: split for name, split in splits.items() if split.labels}
    if not splits:
        raise InputError(f"{data} has no labelled image. Check --data.")
    if len(splits) > 1:
        held_out = splits.get("validation") or splits.get("test")
        if "train" not in splits or held_out is None:
            raise InputError(f"{data} needs a train split, and a validation or test split.")
        return splits["train"], held_out
    [lone] = splits.values()
    is_held = np.array([tenth_of(identity) == 9 for identity in _identities(lone)])
    train, held_out = (
        Labelled(_select(lone.pictures, rows), [lone.labels[i] for i in rows], lone.classes)
        for rows in (np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist())
    )
    classes = lone.classes or _in_order(lone.labels)
    if not train.labels:
        train, held_out = held_out, train
    return train._replace(classes=classes), held_out


def _number(data: str, train: Labelled, held_out: Labelled) -> tuple[list[str], Host, Host]:
    """Number the classes. Case is ignored, so `Cat` in one split is `cat` in another."""
    classes = list(dict.fromkeys([*train.classes, *_in_order(train.labels)]))
    if len(classes) < 2:
        raise InputError(f"{data} has only the class {classes[0]}. It needs at least two.")
    numbers = {name.casefold(): i for i, name in enumerate(classes)}
    numbers |= {name: i for i, name in enumerate(classes)}
    for name in _in_order(held_out.labels):
        if name not in numbers and name.casefold() not in numbers:
            raise InputError(
                f"{data} holds out images of the class {name}, but has none to train on. "
                "Give both splits the same classes."
            )
        numbers.setdefault(name, numbers.get(name.casefold(), 0))
    first, second = (np.array([numbers[x] for x in s.labels], np.int32) for s in (train, held_out))
    return classes, first, second


def _in_order(labels: Sequence[str]) -> list[str]:
    names = set(labels)
    return sorted(sorted(names), key=int if all(name.isdecimal() for name in names) else str)


def _select(pictures: Host | Sequence[Picture], rows: Sequence[int]) -> Host | Sequence[Picture]:
    return pictures[list(rows)] if isinstance(pictures, np.ndarray) else [pictures[i] for i in rows]


def _identities(split: Labelled) -> Iterator[bytes]:
    return (x.tobytes() if isinstance(x, np.ndarray) else x.identity for x in split.pictures)
