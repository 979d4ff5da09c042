"""Host arrays to and from safetensors files."""

import contextlib
import errno
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from mlxcluster.arrays.protocol import Host
from mlxcluster.errors import InputError, first_line


def save_tensors(path: Path, tensors: Mapping[str, Host]) -> None:
    contiguous = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    try:
        save_file(contiguous, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(errno.EIO, first_line(error), str(path)) from error
    with contextlib.suppress(OSError):  # safetensors leaves it readable by its owner alone.
        path.chmod(path.parent.stat().st_mode & 0o666)


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error


def load_tensors(path: Path) -> dict[str, Host]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def tensor_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    with open_tensors(path) as file:
        return {n: tuple(file.get_slice(n).get_shape()) for n in file.keys()}  # noqa: SIM118


def sha256_of(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                digest.update(block)
    return digest.hexdigest()
