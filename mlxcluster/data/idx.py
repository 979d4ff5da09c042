"""IDX files, as MNIST and its kin come: images and labels in pairs, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.labelled import Labelled
from mlxcluster.data.naming import split_of
from mlxcluster.data.source import LONE
from mlxcluster.data.tables import check_size
from mlxcluster.errors import InputError, first_line

_NAME = re.compile(r"(.*)(images|labels)[-._]idx\d[-._]ubyte(\.gz)?", re.IGNORECASE)
_GZIP, _UNSIGNED_BYTES = b"\x1f\x8b", b"\0\0\x08"


def choose(files: Sequence[Path]) -> list[Path]:
    """One copy of each file, since downloaders leave the gzipped one beside the unpacked."""
    found = {_role(file): file for file in reversed(files) if _NAME.fullmatch(file.name)}
    return sorted(found.values())


def read(files: Sequence[Path]) -> dict[str, Labelled]:
    by_role, splits = {_role(file): file for file in files}, {}
    for (folder, prefix, _), file in by_role.items():
        for kind in ("images", "labels"):
            if (folder, prefix, kind) not in by_role:
                raise InputError(f"{file} has no file of {kind} beside it. Download that one too.")
    for (folder, prefix, kind), file in by_role.items():
        if kind != "images":
            continue
        split = "test" if "t10k" in prefix else split_of(prefix) or LONE
        if split in splits:
            raise InputError(f"{file} is a second {split} set. Pass the folder of one data set.")
        images, labels = _array(file, (3, 4)), _array(by_role[folder, prefix, "labels"], (1,))
        if len(images) != len(labels):
            raise InputError(
                f"{file} has {len(images)} images for {len(labels)} labels. Download both again."
            )
        pixels = images[..., None] if images.ndim == 3 else images
        splits[split] = Labelled(pixels, [str(label) for label in labels.tolist()])
    return splits


def _role(file: Path) -> tuple[Path, str, str]:
    match = _NAME.fullmatch(file.name.lower())
    assert match
    # Some archives unpack each file into a folder of its own name.
    folder = file.parent.parent if _NAME.fullmatch(file.parent.name) else file.parent
    return folder, match[1], match[2]


def _array(path: Path, ranks: tuple[int, ...]) -> Host:
    with path.open("rb") as raw:
        is_packed = raw.read(2) == _GZIP  # Browsers unpack a download and keep its name.
    try:
        with gzip.open(path) if is_packed else path.open("rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or magic[3] not in ranks:
                raise ValueError("it does not start as an IDX file of that kind does")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            check_size(path, size := math.prod(shape))
            if len(content := file.read(size + 1)) != size or not all(shape[1:]):
                raise ValueError(f"its size is not that of {' x '.join(map(str, shape))} bytes")
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. Download it again.") from error
    return np.frombuffer(content, np.uint8).reshape(shape)
