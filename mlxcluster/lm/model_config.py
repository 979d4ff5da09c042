"""A model's config, in keys that mlx-lm and transformers read alike.

mlx-lm reads the keys of the hub's configs, and has defaults of its own. transformers 5 saves some
under other names. What transformers makes of a config counts as its meaning.
"""

import copy
import math
from typing import Any

Config = dict[str, Any]

# From the hub's key to transformers'.
_ALIASES = {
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


def config_for_both(config: Config) -> Config:
    """With transformers' defaults, and with the hub's keys beside its own."""
    if parsed := parsed_by_transformers(config):
        config = _completed(config, parsed)
    if config["model_type"] in ("qwen3_5_text", "qwen3_5_moe_text"):  # mlx-lm has only the whole.
        outer = {key: config.get(key) for key in ("architectures", "tie_word_embeddings")}
        kind = config["model_type"].removesuffix("_text")
        return outer | {"model_type": kind, "text_config": config}
    return config


def parsed_by_transformers(config: Config) -> Any:
    """None where transformers does not know the architecture, or cannot read this config."""
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    except Exception:  # Its configs raise every kind of error.
        return None


def text_config(config: Config) -> Config:
    return config.get("text_config") or config


def windowed_layers(config: Config) -> list[int]:
    """The blocks that transformers gives a sliding window which is shorter than the context."""
    window, parsed = config.get("sliding_window"), parsed_by_transformers(config)
    if not window or not parsed or not hasattr(type(parsed)(), "sliding_window"):
        return []
    if window >= config.get("max_position_embeddings", math.inf):
        return []
    kinds = config.get("layer_types") or ["sliding_attention"] * config["num_hidden_layers"]
    return [number for number, kind in enumerate(kinds) if kind == "sliding_attention"]


def _completed(config: Config, parsed: Any) -> Config:
    known = parsed.to_diff_dict()
    known = {key: value for key, value in known.items() if key not in parsed.sub_configs}
    found = config | known | {"model_type": config.get("model_type", parsed.model_type)}
    found |= {alias: found[key] for alias, key in parsed.attribute_map.items() if key in found}
    found |= _hub_keys(found)
    aliases = _ALIASES.get(found["model_type"], {})
    found = {alias: found[key] for alias, key in aliases.items() if key in found} | found
    if "text_config" in config and hasattr(parsed, "text_config"):
        found["text_config"] = _completed(config["text_config"], parsed.text_config)
        if size := found["text_config"].get("vocab_size"):
            found["vocab_size"] = size
    return found


def _hub_keys(config: Config) -> Config:
    keys: Config = {}
    rope = config.get("rope_parameters") or {}
    if config["model_type"] == "gemma3_text":
        keys["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    if "rope_theta" in rope:
        keys |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if rope.get("rope_type", "default") != "default":
            keys["rope_scaling"] = rope | {"type": rope["rope_type"]}
    layers = config.get("layer_types") or []
    if (key := _PERIODS.get(config["model_type"])) and "full_attention" in layers:
        keys[key] = layers.index("full_attention") + 1
    if config["model_type"] == "gemma4_text" and config.get("per_layer_config"):
        wide = next(iter(config["per_layer_config"].values()))
        keys["global_head_dim"] = wide.get("head_dim", config["head_dim"])
        keys["num_global_key_value_heads"] = wide.get("num_key_value_heads")
    return keys
