"""The transformers side of `ModelBackend`."""

import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch.nn import functional

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.backends.cpu.compiled_twin import CompiledTwin
from mlxcluster.backends.cpu.numpy_twin import Linear, Norm
from mlxcluster.backends.torch.lora import LoraLayers, factors
from mlxcluster.backends.torch.packed_linear import pack
from mlxcluster.errors import InputError
from mlxcluster.lm.backend import Layer, ModelBackend, Wanted
from mlxcluster.lm.families import family_of
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import from_files, from_mlx, swapped_axes

# The name depends on the architecture and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# transformers patches its classes while it loads. Two threads could leave the patches in place.
_LOADING = threading.Lock()


def load(
    source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None
) -> ModelBackend:
    if source.is_mlx_quantized:
        raise InputError(
            f"{source.name} is quantized for MLX, so a torch rank cannot load it. "
            "Use MLX ranks only, or an unquantized model."
        )
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{source.name} ({source.model_type}) is not a causal language model.")
    kind, precision = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], getattr(torch, dtype)
    with _LOADING:
        if only:
            model, missing = _load_part(kind, config, source, precision, xp.device, only)
        else:
            model, missing = _load_whole(kind, config, source, precision, xp.device)
    if missing:  # transformers would fill them at random.
        raise InputError(f"{source.name} lacks {len(missing)} tensors, such as {min(missing)}.")
    for layer in model.modules():
        if isinstance(layer, torch.nn.Embedding):
            layer.padding_idx = None  # Or that row gets no gradient, though it may end every turn.
    network = TorchModel(model.eval().requires_grad_(False), xp)
    # Other architectures may read a layer's weight instead of calling the layer.
    if frozen and family_of(source.config):
        embedding = model.get_input_embeddings().weight
        for path, layer in model.named_modules():
            if isinstance(layer, torch.nn.Linear) and (not only or only(path)):
                pack(layer, tied=layer.weight is embedding)
    return network


def free_device_bytes(xp: Backend) -> int | None:
    if xp.device.startswith("cuda"):
        return torch.cuda.mem_get_info(xp.device)[0]
    return torch.mps.recommended_max_memory() if xp.device.startswith("mps") else None


def _load_whole(
    kind: Any, config: Any, source: ModelSource, dtype: torch.dtype, device: str
) -> tuple[Any, list[str]]:
    converted = dict(_respelled(source, lambda name: True)) if _is_from_mlx(source) else None
    model, info = kind.from_pretrained(
        None if converted else source.folder,
        config=config,
        state_dict=converted,
        dtype=dtype,
        use_safetensors=True,
        output_loading_info=True,
    )
    return model.to(device), list(info["missing_keys"])


def _load_part(
    kind: Any, config: Any, source: ModelSource, dtype: torch.dtype, device: str, only: Wanted
) -> tuple[Any, list[str]]:
    """Every other weight is one zero, repeated to its shape."""
    with torch.device("meta"):
        model = kind(config)
    empty = dict(model.named_parameters())
    found = {
        name: weight.to(device, dtype, copy=True)  # Or the whole file would stay mapped.
        for name, weight in _respelled(source, lambda name: name in empty and only(name))
    }
    zero, filled = torch.zeros((), dtype=dtype, device=device), {}
    for name, blank in empty.items():
        if name in found and found[name].shape != blank.shape:
            raise ValueError(f"{name} has another shape than config.json says")
        filled[id(blank)] = torch.nn.Parameter(found.get(name, zero).expand(blank.shape), False)
    for layer in list(model.modules()):
        for leaf, blank in list(layer.named_parameters(recurse=False)):
            setattr(layer, leaf, filled[id(blank)])
        for leaf, child in layer.named_children():
            if hasattr(child, "inv_freq"):  # The rotary embedding computes its own buffers.
                setattr(layer, leaf, type(child)(config).to(device))
    return model, [name for name in empty if only(name) and name not in found]


def _is_from_mlx(source: ModelSource) -> bool:
    """Whether mlx-lm wrote the weights in a way that transformers does not read."""
    kind = source.model_type
    with safe_open(source.weight_files[0], "pt") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    renamed = any(from_mlx(kind, name) != name for name in shapes)
    # torch keeps a depthwise convolution's single input channel in the middle, and MLX last.
    swapped = any(s[2:] == [1] and swapped_axes(kind, n) for n, s in shapes.items())
    return renamed or swapped


def _respelled(source: ModelSource, only: Wanted) -> Iterator[tuple[str, Array]]:
    kind, is_from_mlx = source.model_type, _is_from_mlx(source)
    for path in source.weight_files:
        with safe_open(path, "pt") as file:
            for stored in file.keys():  # noqa: SIM118
                if only(name := from_files(kind, stored)):
                    weight = file.get_tensor(stored)
                    axes = is_from_mlx and swapped_axes(kind, name)
                    yield name, weight.permute(axes).contiguous() if axes else weight


class TorchModel:
    launch: Callable[..., None] | None = None

    def __init__(self, model: Any, xp: Backend) -> None:
        self._model = model
        self._xp = xp
        self._modules = dict(model.named_modules())
        arguments = inspect.signature(model.forward).parameters
        self._cache_argument = next((name for name in _CACHE_NAMES if name in arguments), "cache")
        lora = LoraLayers(self._modules)
        self.linears, self.lora_gate = lora.linears, lora.gate
        self.set_lora: Callable[[str, Array, Array], None] = lora.set
        # Every place where a weight is used, under the first of its names.
        first_name = {id(weight): name for name, weight in model.named_parameters()}
        self._uses: dict[str, list[tuple[Any, str]]] = {name: [] for name in first_name.values()}
        for name, weight in model.named_parameters(remove_duplicate=False):
            path, _, leaf = name.rpartition(".")
            self._uses[first_name[id(weight)]].append((self._modules[path], leaf))

    def weights(self) -> Params:
        return {name: getattr(*uses[0]).detach() for name, uses in self._uses.items()}

    def set_weights(self, weights: Params) -> None:
        for name, weight in weights.items():
            for layer, leaf in self._uses[name]:
                layer._parameters[leaf] = weight  # As torch.func.functional_call does.

    def forward(self, tokens_bt: Array, last: int) -> Array:
        output = self._model(tokens_bt.long(), use_cache=False, logits_to_keep=last)
        return output.logits[:, -last:]

    def advance(self, tokens_bt: Array, cache: Any) -> tuple[Array, Any]:
        past = {} if cache is None else {self._cache_argument: cache}
        output = self._model(tokens_bt.long(), use_cache=True, logits_to_keep=1, **past)
        if not (caches := [output[name] for name in _CACHE_NAMES if name in output]):
            raise InputError(f"{type(self._model).__name__} keeps no cache, so it cannot sample.")
        return output.logits[:, -1], caches[0]

    def module(self, path: str) -> Any:
        return self._modules.get(path)

    def weight(self, name: str) -> Array | None:
        return getattr(*self._uses[name][0]) if name in self._uses else None

    def head(self, hidden_nd: Array) -> Array:
        return self._model.lm_head(hidden_nd)

    def rotation(self, attention_path: str, positions_n: Array) -> Layer:
        rotary = self._modules.get("model.rotary_emb") or self._modules["model.pos_emb"]
        like = self._model.get_input_embeddings().weight
        cos_n1d, sin_n1d = (x[0, :, None] for x in rotary(like, positions_n[None].long()))
        half = cos_n1d.shape[-1] // 2
        signed_sin_n1d = torch.cat([-sin_n1d[..., :half], sin_n1d[..., half:]], -1)
        return lambda x_nhd: torch.addcmul(x_nhd * cos_n1d, x_nhd.roll(half, -1), signed_sin_n1d)

    def causal_attention(self, q_bhtd: Array, k_bhtd: Array, v_bhtd: Array) -> Array:
        (b, h, t, d), (_, shared_heads, length, _) = q_bhtd.shape, k_bhtd.shape
        repeats = h // shared_heads
        if t < length:  # Heads that share keys go side by side, so that no cache is copied.
            seen = None
            if t > 1:
                seen = q_bhtd.new_ones((t, length), dtype=torch.bool).tril(length - t)
                seen = seen.repeat(repeats, 1)
            q = q_bhtd.reshape(b, shared_heads, -1, d)
            return functional.scaled_dot_product_attention(q, k_bhtd, v_bhtd, seen).reshape(
                b, h, t, d
            )
        k_bhtd, v_bhtd = (x.repeat_interleave(repeats, 1) for x in (k_bhtd, v_bhtd))
        return functional.scaled_dot_product_attention(q_bhtd, k_bhtd, v_bhtd, is_causal=True)

    def twin(self, *, compiled: bool) -> CompiledTwin | None:
        is_packed = all(hasattr(self._modules[path], "panels") for path in self.linears)
        if compiled and is_packed and getattr(self._model.config, "hidden_act", "silu") == "silu":
            return CompiledTwin(self, self._xp, self._describe, self._model.lm_head.panels.kernels)
        return None

    def copy_for_twin(self, most_bytes: float) -> int:
        return 0

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def _describe(self, path: str) -> Any:
        module: Any = self._modules.get(path)
        host = self._xp.to_host
        if path in self.linears:
            pair = factors(module)
            lora = (host(pair[0]), host(pair[1])) if pair else None
            return Linear(module.panels, None if module.bias is None else host(module.bias), lora)
        if hasattr(module, "variance_epsilon"):
            return Norm(host(module.weight), module.variance_epsilon)
        return host(module.weight) if isinstance(module, torch.nn.Embedding) else module
