"""One split of labelled images, as every image reader returns it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlxcluster.arrays import Host


class ImageShape(NamedTuple):
    height: int
    width: int
    channels: int


class Picture(NamedTuple):
    """An image that is still encoded, as a JPEG, a PNG or the like."""

    where: str
    content: Path | bytes
    identity: bytes  # The same on every machine, which decoded pixels need not be.


class Labelled(NamedTuple):
    pictures: Host | Sequence[Picture]  # An array is uint8, (image, row, column, channel).
    labels: Sequence[str]
    classes: Sequence[str] = ()  # In the order of their numbers, where the files give one.
