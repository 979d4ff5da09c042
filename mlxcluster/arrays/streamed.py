"""safetensors files that are written and read a tensor at a time, for models that no rank holds.

The library writes only from a dict that has every tensor in memory.
"""

import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mlxcluster.arrays.files import open_tensors
from mlxcluster.arrays.protocol import Host


def save_streamed(
    path: Path, shapes: Mapping[str, Sequence[int]], fetch: Callable[[str], Host]
) -> None:
    """Write float32 tensors, asking `fetch` for each in turn."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            file.write(np.asarray(fetch(name), "<f4", order="C").reshape(shape).reshape(-1).data)


def load_tensor(path: Path, name: str) -> Host:
    """The file is closed again, so that the pages it mapped do not add up."""
    with open_tensors(path) as file:
        return file.get_tensor(name)
