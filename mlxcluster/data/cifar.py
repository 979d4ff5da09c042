"""CIFAR-10 and CIFAR-100, in the binary version or the Python version.

The latter is pickled, and unpickling can run code. So it is only scanned, for the few strings
and numbers in it: no object is ever built.
"""

import pickletools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.labelled import Labelled
from mlxcluster.data.tables import check_size
from mlxcluster.errors import InputError, first_line
from mlxcluster.text import read_text

SIDE, IMAGE_BYTES = 32, 3 * 32 * 32
_BATCH = re.compile(r"(data_batch_\d+|test_batch|train|test)(\.bin)?")
_NAMES = ("batches.meta.txt", "fine_label_names.txt", "batches.meta", "meta")
_KEYS = ("label_names", "fine_label_names", "coarse_label_names", "num_cases_per_batch", "num_vis")


def choose(files: Sequence[Path]) -> list[Path]:
    """The files of the first version found. CIFAR-100's count only beside its label names."""
    names = {file.parent: file for file in files if file.name.lower() in _NAMES}
    batches = [
        file
        for file in files
        if _BATCH.fullmatch(file.name.lower())
        and ("batch" in file.name.lower() or file.parent in names)
    ]
    folders = sorted({file.parent for file in batches})
    if len({"batch" in file.name.lower() for file in batches}) > 1:
        raise InputError(f"{folders[0].parent} holds CIFAR-10 and CIFAR-100. Pass one's folder.")
    return [file for file in (*batches, *names.values()) if file.parent in folders[:1]]


def read(files: Sequence[Path]) -> dict[str, Labelled]:
    classes: list[str] = []
    batches: dict[str, list[tuple[Host, list[int], Path]]] = {}
    for file in files:
        check_size(file, file.stat().st_size)
        name = file.name.lower()
        try:
            if name in _NAMES:
                classes = read_text(file).split() if name.endswith(".txt") else _names(file)
            else:
                batch = _binary(file) if name.endswith(".bin") else _pickled(file)
                split = "test" if name.startswith("test") else "train"
                batches.setdefault(split, []).append((*batch, file))
        except ValueError as error:
            raise InputError(
                f"{file} is damaged: {first_line(error)}. Download it again."
            ) from error

    splits = {}
    for split, parts in batches.items():
        for _, numbers, file in parts:
            if classes and not 0 <= min(numbers) <= max(numbers) < len(classes):
                raise InputError(f"{file} has a label that has no name. Download it again.")
        planes = np.concatenate([part[0] for part in parts]).reshape(-1, 3, SIDE, SIDE)
        labels = [classes[n] if classes else str(n) for part in parts for n in part[1]]
        splits[split] = Labelled(planes.transpose(0, 2, 3, 1), labels, classes)
    return splits


def _binary(file: Path) -> tuple[Host, list[int]]:
    """Each image follows its label. CIFAR-100 puts a coarse label before that."""
    row_bytes = IMAGE_BYTES + (1 if "batch" in file.name.lower() else 2)
    content = np.fromfile(file, np.uint8)
    if not content.size or content.size % row_bytes:
        raise ValueError(f"its size is no multiple of {row_bytes} bytes")
    rows = content.reshape(-1, row_bytes)
    return rows[:, -IMAGE_BYTES:], rows[:, -IMAGE_BYTES - 1].tolist()


def _pickled(file: Path) -> tuple[Host, list[int]]:
    values = _scan(file)
    start = next((i for i, x in enumerate(values) if x in ("labels", "fine_labels")), len(values))
    labels = []
    for value in values[start + 1 :]:
        if not isinstance(value, int):
            break
        labels.append(value)
    pixels = max((x for x in values if isinstance(x, str)), key=len, default="")
    if not labels or len(pixels) != len(labels) * IMAGE_BYTES:
        raise ValueError("it does not hold an image for each label")
    return np.frombuffer(pixels.encode("latin-1"), np.uint8).reshape(len(labels), -1), labels


def _names(file: Path) -> list[str]:
    names: dict[str, list[str]] = {}
    key = ""
    for value in _scan(file):
        if value in _KEYS:
            key = str(value)
        else:
            names.setdefault(key, []).append(str(value))
    return names.get("label_names") or names.get("fine_label_names", [])


def _scan(file: Path) -> list[str | int]:
    """A pickle's strings and whole numbers, in their order."""
    values: list[str | int] = []
    for opcode, value, _ in pickletools.genops(file.read_bytes()):
        if isinstance(value, bytes | bytearray):
            values.append(value.decode("latin-1"))
        elif isinstance(value, str) or (isinstance(value, int) and "INT" in opcode.name):
            values.append(value)
    return values
