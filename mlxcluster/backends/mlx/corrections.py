"""What a config asks for and mlx-lm leaves out, added to its modules in place."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.backends.mlx.setup import mx

# isort: split
from mlx_lm.models import base, gemma3_text, rope_utils

from mlxcluster.lm.model_config import Config, windowed_layers


def correct(library: Any, layers: list[Any], config: Config) -> None:
    """`config` is the text model's."""
    rope = config.get("rope_scaling") or {}
    for module in library.modules():
        if type(module) is rope_utils.YarnRoPE and "rope_theta" in rope:
            _correct_yarn(module, rope)
        elif type(module) is gemma3_text.Gemma3Model:
            _correct_embedding_scale(module.embed_tokens, config["hidden_size"] ** 0.5)
    if lacks_window(library, layers, config):
        for number in windowed_layers(config):
            _add_window(layers[number], config["sliding_window"])


def lacks_window(library: Any, layers: list[Any], config: Config) -> bool:
    """Whether the model masks no window, though its blocks could be given one."""
    text_model = library.get("language_model", library)
    has_window = hasattr(getattr(text_model, "args", None), "sliding_window") and (
        config["model_type"] != "mistral" or config.get("layer_types")
    )
    arguments = list(inspect.signature(layers[0].__call__).parameters)
    return not has_window and arguments[1:] == ["mask", "cache"]


def _add_window(block: Any, window: int) -> None:
    def call(inner: Any, x: Array, mask: Any = None, cache: Any = None) -> Array:
        return inner(x, base.create_attention_mask(x, cache, window_size=window), cache)

    _wrap(block, call)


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


def _correct_embedding_scale(embedding: Any, scale: float) -> None:
    """mlx-lm rounds Gemma 3's to bfloat16, whatever the model's dtype."""
    ratio = scale / mx.array(scale, mx.bfloat16).item()

    def call(inner: Any, tokens: Array) -> Array:
        rows = inner(tokens)
        return rows if rows.dtype == mx.bfloat16 else rows * ratio

    _wrap(embedding, call)


def _wrap(module: Any, call: Callable[..., Array]) -> None:
    """`call` gets the module's own `__call__` first."""
    kind = type(module)

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Array:
        return call(kind.__call__.__get__(self), *args, **kwargs)

    module.__class__ = type(kind.__name__, (kind,), {"__call__": wrapper})
