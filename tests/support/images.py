"""Small sets of labelled images, written in the formats that users have."""

import gzip
import struct

import numpy as np


def stripes(count, side=12, seed=0):
    """Grey noise, brighter in the third of its rows that the label names."""
    random = np.random.RandomState(seed)
    labels = random.randint(0, 3, count).astype("uint8")
    bright = np.arange(side) * 3 // side == labels[:, None]
    noise = random.randint(0, 128, (count, side, side))
    return (noise + 127 * bright[:, :, None]).astype("uint8"), labels


def idx_bytes(array):
    return b"\0\0\x08" + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, prefix, images, labels):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
    (folder / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(labels)))
    return folder
