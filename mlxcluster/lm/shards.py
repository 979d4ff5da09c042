"""A model's weight files. One that is not on this machine is fetched when a tensor of it is read.

Until then its outline, which is its hash and its header, describes it. The hub has its own kind of
shard, in `hub.py`.
"""

import abc
import functools
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Host
from mlxcluster.arrays.files import sha256_of
from mlxcluster.arrays.streamed import LazyTensor, RowReader, entry_dtype, lazy_tensors, read_header
from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.weight_mapping import EMBEDDING, HEAD, Tensors, canonical

WEIGHT_FILES, INDEX = "model*.safetensors", "model.safetensors.index.json"
# In a joining node's copy of a model folder, the outlines of the shards that it was not sent.
OUTLINES = ".shards.json"

# A shard's "sha256" and "size", its "header", and the "start" of its tensors.
Outline = dict[str, Any]


class Shard:
    """One that is on this machine."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def sha256(self) -> str:
        return sha256_of(self.path)

    def fetch(self) -> Path:
        return self.path

    def tensors(self) -> Tensors:
        return lazy_tensors(self.path)


@dataclass(frozen=True)
class RemoteTensor(LazyTensor):
    shard: "RemoteShard"
    key: str


class RemoteShard(Shard, abc.ABC):
    def __init__(self, path: Path, outline: Outline) -> None:
        super().__init__(path)
        self.outline = outline
        self.sha256 = outline["sha256"]

    @abc.abstractmethod
    def fetch(self) -> Path:
        """Bring it here unless it is, and check it against its hash."""

    @abc.abstractmethod
    def sample(self, key: str) -> str:
        """A hash of some or all of the embedding or the output layer, without the shard."""

    def tensors(self) -> Tensors:
        return {key: self._tensor(key, entry) for key, entry in self.outline["header"].items()}

    def _tensor(self, key: str, entry: dict[str, Any]) -> RemoteTensor:
        def whole() -> Host:
            return self._fetched[key].read()

        shape = tuple(entry["shape"])
        read = RowReader(lambda rows: whole()[rows]) if shape else whole
        return RemoteTensor(shape, entry_dtype(entry), read, self, key)

    @functools.cached_property
    def _fetched(self) -> Tensors:
        return lazy_tensors(self.fetch())


class PeerShard(RemoteShard):
    """Of a model folder on the first node of a job that this node joined."""

    def fetch(self) -> Path:
        if not self.path.exists():
            from mlxcluster.cluster.launch import holders  # zeroconf is slow to import.

            holders.fetch(self.path, self.sha256, self.outline["size"])
        return self.path

    def sample(self, key: str) -> str:
        return self.outline["samples"][key]


def shards_in(folder: Path) -> list[Shard]:
    outlines = _outlines_in(folder)
    if all((folder / name).exists() for name in outlines):
        return [*map(Shard, sorted(folder.glob(WEIGHT_FILES)))]
    return [PeerShard(folder / name, outlines[name]) for name in sorted(outlines)]


def _outlines_in(folder: Path) -> dict[str, Outline]:
    try:
        return json.loads((folder / OUTLINES).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {folder / OUTLINES}: {first_line(error)}.") from error


def outlines_for_peers(shards: Sequence[Shard], model_type: str) -> str:
    """The text of `OUTLINES`."""
    outlines = {}
    for shard in shards:
        start, header = read_header(shard.fetch())
        samples = {
            key: _hash(tensor)
            for key, tensor in shard.tensors().items()
            if any(x.fullmatch(canonical(model_type, key)) for x in (HEAD, EMBEDDING))
        }
        facts = {"sha256": shard.sha256, "size": shard.path.stat().st_size}
        outlines[shard.path.name] = facts | {"start": start, "header": header, "samples": samples}
    return json.dumps(outlines)


def _hash(tensor: LazyTensor) -> str:
    digest = hashlib.sha256()
    for chunk in tensor.chunks():
        digest.update(chunk.tobytes())
    return digest.hexdigest()
