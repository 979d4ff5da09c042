"""transformers' models and their weights. Its conversion mapping converts the canonical tensors."""

import collections
import copy
import functools
import inspect
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.arrays.streamed import LazyTensor, lazy_tensors
from mlxcluster.backends.torch.lora import TorchLoraLayers
from mlxcluster.backends.torch.quantized import PackedWeight
from mlxcluster.errors import InputError
from mlxcluster.lm.ignored_keys import ignored_by_transformers
from mlxcluster.lm.model_files import WEIGHTS_FILE, ModelFiles, are_equal
from mlxcluster.lm.shards import INDEX
from mlxcluster.lm.source import ModelSource, read_json
from mlxcluster.lm.weight_mapping import BUFFERS, block_of, canonical
from mlxcluster.lm.weights import ModelBackend, Sources, check_shapes, fitted, not_causal

# transformers patches its classes while it builds. Two threads could leave the patches in place.
_BUILDING = threading.Lock()
_TEXT_MODEL = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^language_model\.": "",
}


class LibraryModel(ModelBackend):
    def __init__(self, source: ModelSource, xp: Backend, dtype: str, *, frozen: bool) -> None:
        if ignored := ignored_by_transformers(source.config):
            raise InputError(
                f"transformers does not follow {ignored[0]} in {source.name}'s config.json, so "
                "its results would be wrong. Pass --backend mlx."
            )
        self._dtype, self._frozen = getattr(torch, dtype), frozen
        files = ModelFiles(source, as_stored=source.needs_a_quantizer)
        # The tensors of a format that only its quantizer reads, and only all at once.
        self._loaded: Params = {}
        with _BUILDING:
            if source.needs_a_quantizer:
                library = _load_quantized(files, self._dtype).to(xp.device)
                self._loaded = _state(library)
                if not frozen and any(map(_is_packed, self._loaded.values())):
                    raise InputError(
                        f"{source.name} stays quantized on torch, so it cannot be trained in full, "
                        "split for training or exported. Use an unquantized model."
                    )
                files = ModelFiles(files.source, _in_memory(self._loaded, xp))
            else:
                library = _build(files, self._dtype, xp.device)
        _require_causal(source, library.config)
        for layer in library.modules():
            if isinstance(layer, torch.nn.Embedding):
                layer.padding_idx = None  # Or that row gets no gradient, though it may end a turn.
        state = _state(library)
        # Every place where a tensor is used, under the first of its names.
        self._uses: dict[str, list[tuple[dict[str, Any], str]]] = collections.defaultdict(list)
        first_names: dict[int, str] = {}
        self._first_name = {n: first_names.setdefault(id(x), n) for n, x in state.items()}
        for native, first in self._first_name.items():
            path, _, leaf = native.rpartition(".")
            layer = library.get_submodule(path)
            table = layer._parameters if leaf in layer._parameters else layer._buffers
            self._uses[first].append((table, leaf))
        self._blanks = {
            native: torch.empty_like(state[native], device="meta") for native in self._uses
        }
        # Its conversions look up shapes there, and refuse the plain tensors that we assign.
        library.get_parameter = lambda native: self._blanks[self._first_name[native]]
        self.library = library
        files, sources = fitted(files, self._trace)
        buffers = [n for n in sources if not isinstance(state[n], torch.nn.Parameter)]
        super().__init__(library.eval().requires_grad_(False), files, xp, sources, buffers)
        self._start()
        ties = ((block_of(native), block_of(first)) for native, first in self._first_name.items())
        self.blocks_share_weights = any(block != first for block, first in ties)
        modules = {canonical(source.model_type, path): m for path, m in library.named_modules()}
        self.lora = TorchLoraLayers(modules)
        if frozen and source.is_quantized and not source.needs_a_quantizer:
            self.lora.run_experts()  # transformers would unpack them all to use one.

    def _trace(self, files: ModelFiles) -> Sources:
        """Match the tensors as transformers' loader does, and convert them on the meta device."""
        transforms = get_model_conversion_mapping(self.library)
        converters = [t for t in transforms if isinstance(t, WeightConverter)]
        renamings = [t for t in transforms if not isinstance(t, WeightConverter)]
        by_pattern = {p: _differentiable(c) for c in converters for p in c.source_patterns}
        prefix, natives = self.library.base_model_prefix, self._first_name
        conversions: dict[str, _Conversion] = {}
        for name in sorted(files.tensors, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, natives)
            if target not in natives and name in natives:
                target, pattern = name, None
            if target in natives:
                conversion = _Conversion(self.library, target, by_pattern.get(pattern))
                conversions.setdefault(target, conversion).patterns[name] = pattern
        blanks = {n: torch.empty(x.shape, device="meta") for n, x in files.tensors.items()}
        self._conversions: dict[str, _Conversion] = {}
        made = {}
        for conversion in conversions.values():
            for target, blank in conversion(blanks).items():
                first = self._conversions.setdefault(natives[target], conversion)
                made[natives[target]] = blank
                if first is not conversion:
                    _drop_copy(files, *first.patterns, *conversion.patterns)
        check_shapes(files, self._blanks, made)
        return {native: list(c.patterns) for native, c in self._conversions.items()}

    def _submodule(self, path: str) -> Any:
        return self.library.get_submodule(path)

    def _convert(self, weights: Params, natives: list[str]) -> Params:
        conversions = dict.fromkeys(self._conversions[native] for native in natives)
        return {
            self._first_name[n]: x for convert in conversions for n, x in convert(weights).items()
        }

    def _assign(self, native: str, value: Array) -> None:
        for table, leaf in self._uses[native]:
            table[leaf] = value  # As torch.func.functional_call does.

    @torch.inference_mode(False)  # A buffer may be loaded in a pass that takes no gradient.
    def _load(self, natives: list[str]) -> None:
        if self._loaded:
            for native in natives:
                self._assign(native, self._loaded[native])
            return
        plain = []
        for native in natives:
            tensor = self._frozen and self._quantized(native, self._blanks[native].shape)
            if tensor and tensor.format.is_supported:
                self._assign(native, PackedWeight(tensor, self._xp, self._dtype_of(native)))
            else:
                plain.append(native)
        values = self._read_natives(plain)
        for native in plain:
            self._assign(native, values[native].to(self._dtype_of(native)).contiguous())

    def _clear(self, native: str) -> None:
        nan = torch.tensor(torch.nan, device=self._xp.device).to(self._dtype_of(native))
        self._assign(native, nan.expand(self._blanks[native].shape))

    def _dtype_of(self, native: str) -> torch.dtype:
        """transformers keeps some modules in float32."""
        kept = list(self.library._keep_in_fp32_modules_strict or ())
        if self._dtype == torch.float16:
            kept += self.library._keep_in_fp32_modules or ()
        if BUFFERS.search(native) or any(part in native for part in kept):
            return torch.float32
        return self._blanks[native].dtype


class _Conversion:
    """From some canonical tensors to `target`, and to any others that are split off with it."""

    def __init__(self, library: Any, target: str, converter: Any) -> None:
        self._library = library
        self._target = target
        self._converter = converter
        # Which of the converter's patterns each canonical name matched.
        self.patterns: dict[str, str] = {}

    def __call__(self, weights: Params) -> Params:
        if not self._converter:
            return {self._target: weights[min(self.patterns)]}
        converter = copy.deepcopy(self._converter)
        for name, pattern in self.patterns.items():
            converter.add_tensor(self._target, name, pattern, weights[name])
        made = converter.convert(self._target, model=self._library, config=self._library.config)
        return {native: x[0] if isinstance(x, list) else x for native, x in made.items()}


def check_loads(folder: Path) -> None:
    """With transformers' own loader, which would fill a missing tensor at random.

    It is given tensors without values, since it would make a copy of all of a mixture's experts.
    """
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in classes:
        classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = classes[type(config)]
    if kind.config_class is config.sub_configs.get("text_config"):  # As its auto classes do.
        config = config.get_text_config()
    is_sharded = (folder / INDEX).exists()
    files = read_json(folder / INDEX)["weight_map"].values() if is_sharded else [WEIGHTS_FILE]
    state = {
        name: torch.empty(x.shape, device="meta").as_subclass(_Unread)
        for file in set(files)
        for name, x in lazy_tensors(folder / file).items()
    }
    with _BUILDING:
        options = {"config": config, "state_dict": state, "output_loading_info": True}
        _, info = kind.from_pretrained(None, use_kernels=False, **options)
    if missing := info["missing_keys"]:
        raise ValueError(f"it lacks {len(missing)} tensors, such as {min(missing)}")


class _Unread(torch.Tensor):
    """On the meta device, where it stays."""

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.as_subclass(torch.Tensor).to(dtype=kwargs.get("dtype"))


def _differentiable(converter: Any) -> Any:
    """Without the `torch.no_grad` around each of its operations."""
    converter = copy.deepcopy(converter)
    converter.operations[:] = [
        SimpleNamespace(convert=functools.partial(inspect.unwrap(type(op).convert), op))
        for op in converter.operations
    ]
    return converter


def _drop_copy(files: ModelFiles, name: str, tied_name: str) -> None:
    """A copy would be stale in a trained model, and untie the two."""
    if not are_equal(files.tensors[name], files.tensors[tied_name]):
        raise InputError(
            f"{files.source.name} ties {tied_name} to {name}, yet stores different values. "
            "Set tie_word_embeddings to false in its config.json."
        )
    del files.tensors[tied_name]


def _text_model(files: ModelFiles) -> tuple[Any, Any]:
    """Its class and its config."""
    source, classes = files.source, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    whole = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    config = getattr(whole, "text_config", None) or whole
    if type(config) not in classes:
        raise not_causal(source)
    if "tie_word_embeddings" in source.config:
        config.tie_word_embeddings = source.config["tie_word_embeddings"]
    if quantization := getattr(whole, "quantization_config", None):
        config.quantization_config = quantization
    return classes[type(config)], config


def _require_causal(source: ModelSource, config: Any) -> None:
    """BERT and its kin have a class for causal modelling, which only warns of this."""
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_masked and not getattr(config, "is_decoder", True):
        raise not_causal(source)


def _build(files: ModelFiles, dtype: torch.dtype, device: str) -> Any:
    """With its weights on the meta device. As in `from_pretrained`, the model computes the rest."""
    kind, config = _text_model(files)
    with torch.device("meta"):
        library = kind._from_config(config, dtype=dtype)
    for tensor in library.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for name, buffer in list(library.named_non_persistent_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        library.get_submodule(path)._buffers[leaf] = torch.empty_like(buffer, device=device)
    library.initialize_weights()
    return library


def _load_quantized(files: ModelFiles, dtype: torch.dtype) -> Any:
    kind, config = _text_model(files)
    transformers.logging.disable_progress_bar()
    library, info = kind.from_pretrained(
        files.source.fetch_all(),
        config=config,
        dtype=dtype,
        key_mapping=_TEXT_MODEL,
        use_safetensors=True,
        use_kernels=False,  # They would be code from the hub.
        output_loading_info=True,
    )
    check_shapes(files, dict.fromkeys(info["missing_keys"]), {})
    return library


def _state(library: Any) -> Params:
    """Without the entries that bitsandbytes adds to describe a weight."""
    held = dict(library.named_parameters(remove_duplicate=False))
    held |= dict(library.named_buffers(remove_duplicate=False))
    return {name: held[name] for name in library.state_dict() if name in held}


def _is_packed(tensor: Array) -> bool:
    return tensor.ndim > 1 and (tensor.element_size() == 1 or not tensor.is_floating_point())


def _in_memory(state: Params, xp: Backend) -> dict[str, LazyTensor]:
    tensors: dict[int, tuple[str, LazyTensor]] = {}
    for name, x in state.items():
        lazy = LazyTensor(tuple(x.shape), xp.dtype(x), functools.partial(xp.to_host, x))
        tensors.setdefault(id(x), (name, lazy))
    return dict(tensors.values())
