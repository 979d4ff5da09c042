"""A library's model, and its weights under their canonical names.

The model is built without weights. Each of its own tensors, called native here, is a function of
some canonical ones, which the library supplies. Loading and training both go through it.
"""

import abc
import collections
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.arrays.streamed import LazyTensor, lazy_tensors
from mlxcluster.errors import InputError
from mlxcluster.lm.lora_layers import LoraLayers
from mlxcluster.lm.model_files import WEIGHTS_FILE, ModelFiles
from mlxcluster.lm.quantized_tensors import QuantizedTensor, RowNumbers
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import BUFFERS, Tensors, block_of

# For each native tensor, the canonical ones that it is made from.
Sources = Mapping[str, list[str]]
T = TypeVar("T")

_REMEDY = "Restore its files, or try the other --backend."
_IN_A_BLOCK = re.compile(r"(.*?)\.(\d+)\.")


class ModelBackend(abc.ABC):
    """A model as mlx-lm or transformers built it."""

    lora: LoraLayers
    blocks_share_weights = False  # As Zamba's do.

    def __init__(
        self,
        library: Any,
        files: ModelFiles,
        xp: Backend,
        sources: Sources,
        buffers: Iterable[str],
    ) -> None:
        """`buffers` are the native tensors that the library does not train."""
        # The causal language model: token ids in, logits out.
        self.library = library
        self.files = files
        self._xp = xp
        self._sources = sources
        self._natives: dict[str, list[str]] = collections.defaultdict(list)
        for native, names in sources.items():
            for name in names:
                self._natives[name].append(native)
        self._buffers = {name for native in buffers for name in sources[native]}
        self._buffers.update(filter(BUFFERS.search, self._natives))
        # Of every weight, loaded or not. A tied one is there once, and a buffer not at all.
        self.shapes = {
            name: files.tensors[name].shape for name in sorted(self._natives.keys() - self._buffers)
        }
        paths = self._block_paths()
        # The decoder's blocks in order: the library's modules, and their canonical paths.
        self.layers = [self._submodule(native) for native in paths]
        self.blocks = list(paths.values())
        # A block's buffers are loaded with its weights, since they lie in its shards.
        in_blocks = tuple(f"{path}." for path in self.blocks)
        self._unloaded_buffers = {name for name in self._buffers if name.startswith(in_blocks)}

    def load_weights(self, names: Iterable[str]) -> None:
        """From the files, whose shards are fetched as needed. Quantized weights stay packed."""
        names = list(names)
        if self.shapes.keys() <= set(names):  # A rank that has it all can outlive the first node.
            self.files.fetch_from_peers()
        groups = collections.defaultdict(list)
        names += self._take_buffers(names)
        for native in self._natives_of(names):  # By block, to bound what is held twice.
            block = _IN_A_BLOCK.match(native)
            groups[block[0] if block else native].append(native)
        for natives in groups.values():
            self._load(natives)

    def set_weights(self, weights: Params) -> None:
        """Compute with these from now on, differentiably. Give a block's weights together."""
        if self._unloaded_buffers:
            self.load_weights(self._take_buffers(weights))
        for native, value in self._convert(weights, self._natives_of(weights)).items():
            self._assign(native, value)

    def unset_weights(self, names: Iterable[str]) -> None:
        """Free their memory. They are NaN from now on, so that any use of them shows."""
        for native in self._natives_of(names):
            self._clear(native)

    def read_checkpoint(self, folder: Path) -> Callable[[str], Host]:
        """A reader for the weights that `files.save` wrote there. Its buffers are loaded now."""
        saved = self.files.saved_in(folder)
        if self.shapes.keys() - saved.tensors.keys():
            saved.tensors = self.from_native(lazy_tensors(folder / WEIGHTS_FILE)) | saved.tensors
        for name in self._buffers & saved.tensors.keys():
            stored = saved.tensors[name]  # In memory, since old checkpoints are deleted.
            self.files.tensors[name] = replace(stored, read=np.array(stored.read()).copy)
        self.load_weights(self._buffers - self._unloaded_buffers)
        return saved.read

    def from_native(self, stored: Tensors) -> Tensors:
        """The canonical tensors in native ones, which checkpoints of format 1 hold."""
        return {
            name: LazyTensor(shape, "float32", functools.partial(self._unconverted, stored, name))
            for name, shape in self.shapes.items()
            if all(native in stored for native in self._natives[name])
        }

    def _unconverted(self, stored: Tensors, name: str) -> Host:
        """A conversion that only moves numbers about has its transpose as its inverse."""
        xp, natives = self._xp, self._natives[name]
        values = {n: xp.asarray(np.array(stored[n].read(), np.float32)) for n in natives}

        def product(weights: Params) -> tuple[Array, Params]:
            made = self._convert(weights, natives)
            return sum(xp.sum(made[native] * x) for native, x in values.items()), {}

        zeros = {n: xp.zeros(self.shapes[n]) for native in natives for n in self._sources[native]}
        if any(xp.to_host(x).any() for x in self._convert(zeros, natives).values()):
            raise InputError(f"The checkpoint's {natives[0]} cannot be converted to {name}.")
        return xp.to_host(xp.value_and_grad(product, zeros)[1][name])

    def _start(self) -> None:
        self.unset_weights([*self.shapes, *self._unloaded_buffers])
        self.load_weights(self._buffers - self._unloaded_buffers)

    def _take_buffers(self, names: Iterable[str]) -> set[str]:
        """The unloaded buffers of these weights' blocks, which the caller loads."""
        blocks = set(map(block_of, names))
        taken = {name for name in self._unloaded_buffers if block_of(name) in blocks}
        self._unloaded_buffers -= taken
        return taken

    def _natives_of(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(native for name in names for native in self._natives[name]))

    def _quantized(self, native: str, shape: Sequence[int]) -> QuantizedTensor | None:
        """That native tensor, if the library makes it of whole rows of quantized ones."""
        sources = {name: self.files.tensors[name] for name in self._sources[native]}
        quantized = {name: x for name, x in sources.items() if isinstance(x, QuantizedTensor)}
        if len(quantized) < len(sources):
            return None
        rows, xp = RowNumbers(quantized), self._xp
        stand_ins = {name: xp.asarray(x.load("float32")) for name, x in rows.stand_ins.items()}
        try:
            moved = xp.to_host(self._convert(stand_ins, [native])[native])
        except (ValueError, RuntimeError, IndexError):  # It splits or reshapes the inputs.
            return None
        return rows.moved(tuple(shape), LazyTensor(moved.shape, "float32", lambda: moved))

    def _read_natives(self, natives: list[str]) -> Params:
        """In their stored dtype, but vectors in float32, since mlx-lm adds 1 to some norms."""
        stored = {}
        for name in {name for native in natives for name in self._sources[native]}:
            tensor = self.files.tensors[name]
            dtype = "float32" if len(tensor.shape) == 1 and "float" in tensor.dtype else None
            stored[name] = self._xp.asarray(tensor.load(dtype))
        return self._convert(stored, natives)

    def _block_paths(self) -> dict[str, str]:
        """From native to canonical. The decoder is the numbered list with the most weights."""
        sizes: collections.Counter[str] = collections.Counter()
        lists: dict[str, dict[int, str]] = collections.defaultdict(dict)
        for native, [name, *_] in self._sources.items():
            if (theirs := _IN_A_BLOCK.match(native)) and (ours := _IN_A_BLOCK.match(name)):
                sizes[theirs[1]] += math.prod(self.files.tensors[name].shape)
                lists[theirs[1]][int(theirs[2])] = f"{ours[1]}.{ours[2]}"
        [(largest, _)] = sizes.most_common(1)
        return {f"{largest}.{i}": path for i, path in sorted(lists[largest].items())}

    @abc.abstractmethod
    def _submodule(self, path: str) -> Any: ...

    @abc.abstractmethod
    def _convert(self, weights: Params, natives: list[str]) -> Params:
        """These native tensors, from the canonical ones that they are made from."""

    @abc.abstractmethod
    def _assign(self, native: str, value: Array) -> None: ...

    @abc.abstractmethod
    def _load(self, natives: list[str]) -> None: ...

    @abc.abstractmethod
    def _clear(self, native: str) -> None: ...


def fitted(files: ModelFiles, trace: Callable[[ModelFiles], T]) -> tuple[ModelFiles, T]:
    """What `trace` makes of the files in the hub's layout or, if it fails, as they are stored."""
    try:
        return files, trace(files)
    except Exception as error:
        try:
            return (unmapped := files.unmapped()), trace(unmapped)
        except Exception:
            raise error from None


def not_causal(source: ModelSource) -> InputError:
    return InputError(
        f"{source.name} ({source.model_type}) is not a causal language model. Pass one that "
        "predicts each token from those before it."
    )


def check_shapes(files: ModelFiles, expected: Mapping[str, Any], found: Mapping[str, Any]) -> None:
    """Of native tensors. transformers would fill a missing one at random."""
    model = files.source.name
    if missing := expected.keys() - found.keys():
        raise InputError(f"{model} lacks {len(missing)} tensors, such as {min(missing)}. {_REMEDY}")
    for native, blank in expected.items():
        if found[native].shape != blank.shape:
            raise InputError(
                f"{model}'s {native} has the shape {list(found[native].shape)}, where config.json "
                f"calls for {list(blank.shape)}. {_REMEDY}"
            )
