"""A model folder's weights under their canonical names, read and written a tensor at a time."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.arrays.streamed import LazyTensor, RowReader, save_streamed
from mlxcluster.errors import InputError
from mlxcluster.lm.quantized_models import quantized_in_files, quantized_on_load
from mlxcluster.lm.shards import PeerShard, RemoteTensor, shards_in
from mlxcluster.lm.side_files import save_side_files
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import EMBEDDING, HEAD, Tensors, canonical, in_hub_layout

WEIGHTS_FILE = "model.safetensors"


class ModelFiles:
    """A quantized weight is one `QuantizedTensor`, which reads as its dequantized values.

    `stored` replaces the files' own tensors, for a format that only a library can unpack.

    `as_stored` leaves their layout alone, for an architecture that the mapping gets wrong.
    """

    def __init__(
        self, source: ModelSource, stored: Tensors | None = None, *, as_stored: bool = False
    ) -> None:
        self.source = source
        self.as_stored = as_stored
        self._unpacked = stored
        if stored is None:
            stored = {n: x for shard in source.shards for n, x in shard.tensors().items()}
        lay_out: Any = dict if as_stored else functools.partial(in_hub_layout, source.model_type)
        is_packed = source.is_stored_quantized and not source.needs_a_quantizer
        if is_packed and self._unpacked is None:
            by_key = quantized_in_files(source, stored, lay_out)
        else:
            by_key = lay_out(stored)
        # For each canonical name, the one that it has in a file that both libraries read.
        self.keys = {canonical(source.model_type, key): key for key in by_key}
        self.tensors = {name: by_key[key] for name, key in self.keys.items()}
        # The name of the output layer's weight, if it is not the embedding's.
        self.head = next(filter(HEAD.fullmatch, self.tensors), None)
        self._settle_tying(stored)
        if source.quantize and self._unpacked is None:
            self.tensors = quantized_on_load(source.model_type, self.tensors, source.quantize)

    def unmapped(self) -> "ModelFiles":
        return ModelFiles(self.source, self._unpacked, as_stored=True)

    def fetch_from_peers(self) -> None:
        """All shards that only other nodes hold, those with no weight that is loaded included."""
        for shard in self.source.shards:
            if isinstance(shard, PeerShard):
                shard.fetch()

    def read(self, name: str) -> Host:
        """In float32."""
        if name not in self.tensors:
            raise InputError(f"{self.source.folder} has no {name}. Restore its files.")
        return self.tensors[name].load("float32")

    def save(self, names: Collection[str], fetch: Callable[[str], Host], folder: Path) -> None:
        """Write this model with new values for `names`, as mlx-lm and transformers load it.

        All other tensors are copied: buffers, a vision tower, multi-token prediction layers.
        """
        name_of = {self.keys[name]: name for name in self.tensors}

        def value(key: str) -> Host | LazyTensor:
            name = name_of[key]
            return fetch(name) if name in names else self.tensors[name]

        def dtype_of(key: str) -> str:
            return "float32" if name_of[key] in names else self.tensors[name_of[key]].dtype

        save_side_files(self.source, folder, "float32")
        shapes = {key: self.tensors[name].shape for key, name in name_of.items()}
        save_streamed(folder / WEIGHTS_FILE, shapes, value, dtype_of)

    def saved_in(self, folder: Path) -> "ModelFiles":
        """The files of this model in a folder that `save` wrote."""
        return ModelFiles(
            replace(self.source, folder=folder, shards=shards_in(folder), quantize=None),
            as_stored=self.as_stored,
        )

    def _settle_tying(self, stored: Tensors) -> None:
        """As in transformers, a stored head that differs from the embedding beats the config."""
        config = self.source.config
        embedding = next(filter(EMBEDDING.fullmatch, self.tensors), None)
        is_tied = config.get("tie_word_embeddings")
        if is_tied is None:
            is_tied = config.get("text_config", {}).get("tie_word_embeddings")
        if self.head and embedding and is_tied is not False:
            is_tied = self._unpacked is None and self._is_copy(self.head, embedding, stored)
            if is_tied:
                del self.tensors[self.head]
                self.head = None
        if is_tied is not None:
            self.source = replace(self.source, config=_with_tying(config, is_tied))

    def _is_copy(self, head: str, embedding: str, stored: Tensors) -> bool:
        """Of shards that are not here, samples decide. Reading the embedding then checks them."""
        by_name = {canonical(self.source.model_type, key): x for key, x in stored.items()}
        remote = [x for x in map(by_name.get, (head, embedding)) if isinstance(x, RemoteTensor)]
        first, second = self.tensors[head], self.tensors[embedding]
        if len(remote) < 2 or all(x.shard.path.exists() for x in remote):
            return are_equal(first, second)
        if len({x.shard.sample(x.key) for x in remote}) > 1:
            return False
        if second is not remote[1]:
            return are_equal(first, second)
        are_tied = functools.cache(lambda: are_equal(first, second))

        def checked_rows(rows: slice) -> Host:
            if not are_tied():
                raise InputError(
                    f"{self.source.name}'s {head} differs from its embedding in only some rows. "
                    f"Run `hf download {self.source.name}` on every node, and start again."
                )
            return second.row_reader()(rows)

        self.tensors[embedding] = replace(second, read=RowReader(checked_rows))
        return True


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    if first.shape != second.shape:
        return False
    return all(map(np.array_equal, first.chunks(), second.chunks()))


def _with_tying(config: dict[str, Any], is_tied: bool) -> dict[str, Any]:
    config = config | {"tie_word_embeddings": is_tied}
    if "text_config" in config:
        config["text_config"] = _with_tying(config["text_config"], is_tied)
    return config
