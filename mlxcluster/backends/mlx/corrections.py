"""What a config asks for and mlx-lm leaves out, added to its modules in place."""

import dataclasses
import inspect
import math
import re
import sys
import types
from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.backends.mlx.setup import mx, nn

# isort: split
from mlx_lm.models import base, gemma3_text, rope_utils

from mlxcluster.backends.mlx.patching import wrap
from mlxcluster.errors import InputError
from mlxcluster.lm.ignored_keys import TANH_GELUS, WINDOW_KEYS, ignored_by_mlx
from mlxcluster.lm.model_config import Config, parsed_by_transformers, windowed_layers

_ACTIVATION_KEYS = ("hidden_activation", "hidden_act", "activation_function")
_GELUS = {"gelu": nn.gelu} | dict.fromkeys(TANH_GELUS, nn.gelu_approx)
# mlx-lm leaves the epsilon of some of their norms at its default.
_EPSILON_KEYS = {
    "recurrent_gemma": "rms_norm_eps",
    "mamba": "layer_norm_epsilon",
    "mamba2": "layer_norm_epsilon",
}


def correct(library: Any, layers: list[Any], args: Any, source_name: str, config: Config) -> None:
    """Or refuse the model. `config` is the text model's, and `args` what mlx-lm made of it."""
    rope = config.get("rope_scaling") or {}
    read = _keys_read(library, args) | _add_rope_scaling(library, config)
    if parsed := parsed_by_transformers(config):
        read |= _correct_epsilons(library, config)
        _correct_gelu(library, parsed)
    for module in library.modules():
        if type(module) is rope_utils.YarnRoPE and "rope_theta" in rope:
            _correct_yarn(module, rope)
        elif type(module) is rope_utils.SuScaledRoPE and "rope_theta" in rope:
            _correct_long_rope(module, rope)
        elif type(module) is gemma3_text.Gemma3Model:
            _correct_embedding_scale(module.embed_tokens, config["hidden_size"] ** 0.5)
    if config["model_type"] in ("mistral", "ministral3") and not config.get("layer_types"):
        read.discard("sliding_window")  # As in Llama, it would apply only by layer_types.
    takes_a_mask = list(inspect.signature(layers[0].__call__).parameters)[1:] == ["mask", "cache"]
    if "sliding_window" not in read and takes_a_mask and (windowed := windowed_layers(config)):
        read |= WINDOW_KEYS
        for number in windowed:
            _add_window(layers[number], config["sliding_window"])
    if ignored := ignored_by_mlx(config, read):
        raise InputError(
            f"mlx-lm does not follow {ignored[0]} in {source_name}'s config.json, so its results "
            "would be wrong. Pass --backend torch."
        )


def _keys_read(library: Any, args: Any) -> set[str]:
    """The fields of the model's arguments that its source code uses."""
    modules = library.modules()
    arguments = [x for m in modules for x in vars(m).values() if dataclasses.is_dataclass(x)]
    arguments.append(args)
    kinds = {kind for x in (*modules, *arguments) for kind in type(x).__mro__}
    files = {kind.__module__ for kind in kinds if kind.__module__.startswith("mlx_lm.")}
    code = "".join(inspect.getsource(sys.modules[name]) for name in files)
    fields = {field.name for x in arguments for field in dataclasses.fields(x)}
    read = fields & set(re.findall(r"""[."'](\w+)""", code))
    if "rope_parameters" in read:
        read |= {"rope_theta", "rope_scaling", "partial_rotary_factor"}
    # Some models check rope_scaling, and then leave it out.
    return read - {"rope_scaling"} if _has_unscaled_rope(library) else read


def _has_unscaled_rope(library: Any) -> bool:
    ropes = [m for m in library.modules() if re.search("RoPE|Rope|Rotary", type(m).__name__)]
    return bool(ropes) and all(type(rope) is nn.RoPE and rope.scale == 1 for rope in ropes)


def _add_rope_scaling(library: Any, config: Config) -> set[str]:
    """Qwen3's mixtures, for one, leave it out. Gives the keys that are now followed."""
    rope = config.get("rope_parameters") or {}
    is_static = rope.get("rope_type") in ("linear", "llama3", "yarn")
    # Latent attention would also have to scale its scores.
    if not is_static or "kv_lora_rank" in config or not _has_unscaled_rope(library):
        return set()
    for module in library.modules():
        if (old := module.get("rope")) is not None:
            module.rope = rope_utils.initialize_rope(old.dims, old.base, old.traditional, rope)
    return set() if _has_unscaled_rope(library) else {"rope_scaling"}


def _correct_epsilons(library: Any, config: Config) -> set[str]:
    """Gives the keys that are now followed."""
    key = _EPSILON_KEYS.get(config["model_type"])
    for path, module in library.named_modules():
        if path.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.eps = 1e-6  # As in DeepSeek's latent attention, whatever the config says.
        elif key and hasattr(module, "eps"):
            module.eps = config[key]
    return {key} if key else set()


def _correct_gelu(library: Any, parsed: Any) -> None:
    """mlx-lm calls the exact GELU or its approximation, whichever the config names."""
    name = next((getattr(parsed, k) for k in _ACTIVATION_KEYS if hasattr(type(parsed), k)), None)
    if not (gelu := _GELUS.get(str(name))):
        return
    other = "gelu_approx" if gelu is nn.gelu else "gelu"
    for module in library.modules():
        call = inspect.getattr_static(module, "__call__", None)
        if inspect.isfunction(call) and {"nn", other} <= set(call.__code__.co_names):
            names = call.__globals__ | {"nn": types.SimpleNamespace(**vars(nn) | {other: gelu})}
            call = types.FunctionType(
                call.__code__, names, None, call.__defaults__, call.__closure__
            )
            module.__class__ = type(type(module).__name__, (type(module),), {"__call__": call})


def _add_window(block: Any, window: int) -> None:
    def call(inner: Any, x: Array, mask: Any = None, cache: Any = None) -> Array:
        as_array = isinstance(mask, mx.array)
        return inner(x, base.create_attention_mask(x, cache, window, as_array), cache)

    wrap(block, call)


def _correct_yarn(module: Any, rope: Config) -> None:
    """mlx-lm ignores `attention_factor` and `truncate`, which gpt-oss sets."""
    if rope.get("attention_factor") is not None:
        module.mscale = rope["attention_factor"]
    if rope.get("truncate", True):
        return
    dims, theta = module.dims, rope["rope_theta"]

    def feature_with(turns: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / turns
        return dims * math.log(wavelength / (2 * math.pi), theta) / 2

    low = max(feature_with(rope.get("beta_fast") or 32), 0)
    high = min(feature_with(rope.get("beta_slow") or 1), dims - 1)
    slowed = mx.clip((mx.arange(dims // 2) - low) / (high - low), 0, 1)
    module._freqs = theta ** (mx.arange(0, dims, 2) / dims) / (1 - slowed + slowed / rope["factor"])


def _correct_long_rope(module: Any, rope: Config) -> None:
    """mlx-lm uses the long factors at any length, and transformers only past the original one."""
    if rope.get("attention_factor") is not None:
        module._scale = rope["attention_factor"]
    if rope["short_factor"] == rope["long_factor"]:
        return
    long = module._freqs
    short = long * mx.array(rope["short_factor"]) / mx.array(rope["long_factor"])
    module.switch = switch = rope["original_max_position_embeddings"]

    def call(inner: Any, x: Array, offset: Any = 0) -> Array:
        module._freqs = mx.where(mx.array(offset).max() + x.shape[-2] > switch, long, short)
        return inner(x, offset)

    wrap(module, call)


def rope_switch(library: Any) -> int | None:
    """The length beyond which the rotary embedding changes for all positions, if there is one."""
    ropes = (m for m in library.modules() if isinstance(m, rope_utils.SuScaledRoPE))
    return next((getattr(rope, "switch", None) for rope in ropes), None)


def _correct_embedding_scale(embedding: Any, scale: float) -> None:
    """mlx-lm rounds Gemma 3's to bfloat16, whatever the model's dtype."""
    ratio = scale / mx.array(scale, mx.bfloat16).item()

    def call(inner: Any, tokens: Array) -> Array:
        rows = inner(tokens)
        return rows if rows.dtype == mx.bfloat16 else rows * ratio

    wrap(embedding, call)
