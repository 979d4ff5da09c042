"""A model's config, in keys that mlx-lm and transformers read alike.

mlx-lm reads the keys of the hub's configs, and has defaults of its own. transformers 5 saves some
under other names. What transformers makes of a config counts as its meaning.
"""

import copy
import logging
import math
from typing import Any

from mlxcluster.errors import first_line, warn_once

log = logging.getLogger(__name__)

Config = dict[str, Any]

# From the hub's key to transformers'.
ALIASES = {
    "gpt2": {"n_ctx": "n_positions"},
    "gpt_neox": {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"},
    "lfm2": {"block_dim": "hidden_size", "block_ff_dim": "intermediate_size"},
}
# For architectures whose layer_types mlx-lm takes as the distance between full attentions.
_PERIODS = {
    "gemma3_text": "sliding_window_pattern",
    "cohere2": "sliding_window_pattern",
    "qwen3_next": "full_attention_interval",
    "qwen3_5_text": "full_attention_interval",
    "qwen3_5_moe_text": "full_attention_interval",
}
_GRANITE_LAYERS = {"linear_attention": "mamba", "full_attention": "attention"}


def config_for_both(config: Config) -> Config:
    """With transformers' defaults, and with the hub's keys beside its own."""
    config = _completed(config, parsed_by_transformers(config))
    if config["model_type"] in ("qwen3_5_text", "qwen3_5_moe_text"):  # mlx-lm has only the whole.
        shared = ("architectures", "tie_word_embeddings", "eos_token_id")
        outer = {key: config[key] for key in shared if key in config}
        kind = config["model_type"].removesuffix("_text")
        return outer | {"model_type": kind, "text_config": config}
    return config


def text_config(config: Config) -> Config:
    return config.get("text_config") or config


def parsed_by_transformers(config: Config) -> Any:
    """None where transformers does not know the architecture, or cannot read this config."""
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    except Exception as error:  # Its configs raise every kind of error.
        if (kind := config.get("model_type")) in CONFIG_MAPPING:
            why = f"transformers cannot read this {kind} config ({first_line(error)})"
            warn_once(log, f"{why}, so what mlx-lm makes of it is not checked.")
        return None


def windowed_layers(config: Config) -> list[int]:
    """The blocks that transformers gives a sliding window which is shorter than the context."""
    parsed = parsed_by_transformers(config)
    window = hasattr(type(parsed), "sliding_window") and parsed.sliding_window
    if not window or window >= getattr(parsed, "max_position_embeddings", math.inf):
        return []
    kinds = getattr(parsed, "layer_types", None) or ["sliding_attention"] * parsed.num_hidden_layers
    return [number for number, kind in enumerate(kinds) if kind == "sliding_attention"]


def _completed(config: Config, parsed: Any) -> Config:
    found = dict(config)
    if parsed:
        for key, value in parsed.to_diff_dict().items():
            if (
                found.get(key) is None and key not in parsed.sub_configs
            ) or key == "rope_parameters":
                found[key] = value
        found = {a: found[key] for a, key in parsed.attribute_map.items() if key in found} | found
        if "rope_parameters" in found and not found.get("head_dim"):
            found["head_dim"] = parsed.hidden_size // parsed.num_attention_heads
    found |= _rope_keys(found) | _layer_keys(found)
    aliases = ALIASES.get(found["model_type"], {})
    found = {alias: found[key] for alias, key in aliases.items() if key in found} | found
    if inner := config.get("text_config"):
        text = getattr(parsed, "text_config", None)
        kind = getattr(text, "model_type", found["model_type"])
        found["text_config"] = _completed({"model_type": kind} | inner, text)
        if size := found["text_config"].get("vocab_size"):
            found["vocab_size"] = size
    return found


def _rope_keys(config: Config) -> Config:
    keys: Config = {}
    rope = config.get("rope_parameters") or {}
    if "full_attention" in rope:  # One for each kind of layer.
        if config["model_type"] not in ("gemma3_text", "gemma3n_text", "olmo3"):
            return {}
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" not in rope:
        return keys
    keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") == "default":
        return keys | {"rope_scaling": config.get("rope_scaling")}
    return keys | {"rope_scaling": rope | {"type": rope["rope_type"]}}


def _layer_keys(config: Config) -> Config:
    kind, layers = config["model_type"], config.get("layer_types") or []
    if kind in _PERIODS and "full_attention" in layers:
        return {_PERIODS[kind]: layers.index("full_attention") + 1}
    if kind == "exaone4":  # A letter for each layer: local or global.
        letters = "".join("L" if layer == "sliding_attention" else "G" for layer in layers)
        return {"sliding_window_pattern": letters if config.get("sliding_window") else None}
    if kind == "granitemoehybrid":
        return {
            "layer_types": [_GRANITE_LAYERS.get(layer, layer) for layer in layers],
            "position_embedding_type": config.get("position_embedding_type") or "nope",
        }
    if kind == "gemma4_text" and config.get("per_layer_config"):
        wide = next(iter(config["per_layer_config"].values()))
        return {
            "global_head_dim": wide.get("head_dim", config["head_dim"]),
            "num_global_key_value_heads": wide.get("num_key_value_heads"),
        }
    return {}
