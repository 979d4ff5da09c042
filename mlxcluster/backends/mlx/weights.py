"""mlx-lm's models and their weights. A model's own `sanitize` converts the canonical tensors."""

import collections
import copy
import functools
import io
import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.arrays.streamed import LazyTensor
from mlxcluster.backends.mlx.setup import mx

# isort: split
from mlx.utils import tree_flatten
from mlx_lm import utils

from mlxcluster.backends.mlx.corrections import correct
from mlxcluster.backends.mlx.cpu_arrays import MlxCpuBackend
from mlxcluster.backends.mlx.lora import MlxLoraLayers
from mlxcluster.backends.mlx.quantized import QuantizedFiles, parts_of, quantize_layers
from mlxcluster.backends.mlx.quantized_cpu import OnKernels, use_kernels
from mlxcluster.errors import InputError
from mlxcluster.lm.model_config import Config, config_for_both, text_config
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.quantized_tensors import QuantizedTensor
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import BUFFERS, Tensors, canonical
from mlxcluster.lm.weights import ModelBackend, Sources, check_shapes, fitted


class LibraryModel(ModelBackend):
    def __init__(self, source: ModelSource, xp: Backend, dtype: str, *, frozen: bool) -> None:
        files, quantized = ModelFiles(source, as_stored=_needs_mlx_lms_loader(source)), None
        if "model_file" in source.config:
            raise InputError(f"{source.name} brings its own code, which is never run.")
        if files.as_stored:
            quantized = QuantizedFiles(source.fetch_all(), _config(files), xp)
            files = ModelFiles(files.source, quantized.unpacked())
        self._packed = quantized if frozen else None
        self._dtype = getattr(mx, dtype)
        config = _config(files)
        model_class, args_class = utils._get_classes(config)
        args = args_class.from_dict(copy.deepcopy(config))  # Some change it in place.
        # Its random weights are never evaluated.
        self._build = functools.partial(model_class, args)
        files, (model, sources) = fitted(files, self._trace)
        library = self._packed.model if self._packed else model
        library.eval()
        self._converter = self._build()  # Not the library, whose blocks get wrapped.
        self._may_cast = getattr(library, "cast_predicate", lambda native: True)
        self._owners = _owners(library)
        super().__init__(library, files, xp, sources, buffers=())
        # The quantized weights, in layers that can hold them packed.
        self._quantizing: dict[str, QuantizedTensor] = {}
        if frozen and source.is_quantized and not quantized:
            self._quantize()
        if frozen and isinstance(xp, MlxCpuBackend):
            use_kernels(library, self._dtype)
        correct(library, self.layers, args, source.name, text_config(config))
        self._start()
        modules = {canonical(source.model_type, path): m for path, m in library.named_modules()}
        self.lora = MlxLoraLayers(modules, source.model_type)

    def _trace(self, files: ModelFiles) -> tuple[Any, Sources]:
        """A model without weights, and what each of its tensors is made from."""
        model = self._build()
        self._placeholders = {name: _nan(x.shape, mx.float32) for name, x in files.tensors.items()}
        made = _sanitized(model, files, self._placeholders)
        name_of = {id(x): name for name, x in self._placeholders.items()}
        self._unchanged = {n: name_of[id(x)] for n, x in made.items() if id(x) in name_of}
        changed = {native: x for native, x in made.items() if native not in self._unchanged}
        sources = {native: [name] for native, name in self._unchanged.items()}
        sources |= _dependencies(changed, self._placeholders)
        natives = (
            self._packed.unpacked() if self._packed else dict(tree_flatten(model.parameters()))
        )
        check_shapes(files, natives, made)
        unused = [sources[native][0] for native in made.keys() - natives.keys()]
        if files.head and [files.head] not in sources.values():
            unused.append(files.head)
        if unused:
            raise InputError(
                f"mlx-lm has no place for {files.source.name}'s {min(unused)}. "
                "Pass --backend torch."
            )
        return model, sources

    def native_tensors(self) -> Tensors:
        """The files' tensors as mlx-lm holds and saves them, for a model that is not frozen."""

        def read(native: str) -> Host:
            return self._xp.to_host(self._read_natives([native])[native].astype(mx.float32))

        tensors = {
            native: LazyTensor(x.shape, self._xp.dtype(x), functools.partial(read, native))
            for native, x in tree_flatten(self.library.parameters())
        }
        return tensors | self._quantized_natives()

    def _quantized_natives(self) -> dict[str, QuantizedTensor]:
        found = {}
        for native, layer in self._owners.items():
            is_weight = native.endswith(".weight") and hasattr(layer, "to_quantized")
            if is_weight and (tensor := self._quantized(native, layer.weight.shape)):
                found[native] = tensor
        return found

    def _quantize(self) -> None:
        self._quantizing = self._quantized_natives()
        quantize_layers(self.library, self._quantizing)
        self._owners = _owners(self.library)

    def _submodule(self, path: str) -> Any:
        return _descend(self.library, path.split("."))

    def _convert(self, weights: Params, natives: list[str]) -> Params:
        if all(native in self._unchanged for native in natives):
            return {native: weights[self._unchanged[native]] for native in natives}
        # Some models look at one block to tell the layout of all, and some drop their own head.
        converted = _sanitized(copy.copy(self._converter), self.files, self._placeholders | weights)
        return {native: converted[native] for native in natives}

    def _assign(self, native: str, value: Array) -> None:
        self._owners[native][_key(native.rpartition(".")[2])] = value

    def _load(self, natives: list[str]) -> None:
        if packed := self._packed:
            values = {part: x for native in natives for part, x in packed.take(native).items()}
        else:
            values = self._read_natives([x for x in natives if x not in self._quantizing])
            for native in filter(self._quantizing.__contains__, natives):
                for leaf, part in self._quantizing[native].packed().parts.items():
                    values[native.removesuffix("weight") + leaf] = self._xp.asarray(part)
        values = {n: x.astype(self._dtype_of(n, x)) for n, x in values.items()}
        mx.eval(values)
        for native, value in values.items():
            self._assign(native, value)

    def _clear(self, native: str) -> None:
        for part in parts_of(native, self._owners[native]):
            old = self._owners[part][_key(part.rpartition(".")[2])]
            self._assign(part, _nan(old.shape, self._dtype_of(part, old)))

    def _dtype_of(self, native: str, value: Array) -> Any:
        if not mx.issubdtype(value.dtype, mx.floating):
            return value.dtype
        if isinstance(self._owners[native], OnKernels) and native.endswith((".scales", ".biases")):
            return value.dtype
        is_cast = self._may_cast(native) and not BUFFERS.search(native)
        return self._dtype if is_cast and not native.endswith("global_scale") else mx.float32


def check_loads(folder: Path) -> None:
    """With mlx-lm's own loader, which insists on exactly the model's tensors."""
    utils.load_model(folder, lazy=True)


def _needs_mlx_lms_loader(source: ModelSource) -> bool:
    """It reads formats that we do not, but only from a folder with every shard."""
    config = source.config.get("quantization") or {}
    formats = [config, *(own for own in config.values() if isinstance(own, dict))]
    is_other = any(x.get("mode", "affine") not in ("affine", "mxfp4") for x in formats)
    return is_other or source.needs_a_quantizer


def _owners(library: Any) -> dict[str, Any]:
    natives = (native for native, _ in tree_flatten(library.parameters()))
    return {native: _descend(library, native.split(".")[:-1]) for native in natives}


def _config(files: ModelFiles) -> Config:
    return utils._decode_tagged_floats(config_for_both(files.source.config))


def _sanitized(model: Any, files: ModelFiles, weights: Params) -> Params:
    stored = {files.keys[name]: x for name, x in weights.items()}
    if files.source.model_type == "gpt_oss":  # mlx-lm knows the hub's experts only in MXFP4.
        for key in [key for key in stored if key.endswith("_proj")]:
            stored[f"{key}.weight"] = stored.pop(key).swapaxes(1, 2)
    return model.sanitize(stored) if hasattr(model, "sanitize") else stored


def _dependencies(outputs: Params, inputs: Params) -> dict[str, list[str]]:
    """The inputs that each output depends on, from the edges of MLX's graph, in their order."""
    graph = io.StringIO()
    labelled = {f"in/{name}": x for name, x in inputs.items()}
    # Each output gets a node of its own, though two may be one array.
    labelled |= {f"out/{name}": mx.negative(x) for name, x in outputs.items()}
    mx.export_to_dot(graph, **labelled)
    found = collections.defaultdict(set, {f"in/{name}": {name} for name in inputs})
    for start, end in re.findall(r'^"?([^"\s]+)"? -> "?([^"\s;]+)', graph.getvalue(), re.MULTILINE):
        found[end] |= found[start]
    return {name: sorted(found[f"out/{name}"]) for name in outputs}


def _nan(shape: Sequence[int], dtype: Any) -> Array:
    """One scalar. With all bits set, a scale that is stored as a byte is NaN too."""
    value = float("nan") if mx.issubdtype(dtype, mx.floating) else 255
    return mx.broadcast_to(mx.array(value).astype(dtype), shape)


def _key(part: str) -> str | int:
    return int(part) if part.isdigit() else part


def _descend(module: Any, path: list[str]) -> Any:
    return functools.reduce(operator.getitem, map(_key, path), module)
