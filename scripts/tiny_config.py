"""Shrink any architecture's default config in transformers, by the names of its keys."""

import dataclasses
import itertools
import json
import re
from pathlib import Path
from typing import Any

from mlx_lm import utils
from transformers import AutoConfig

from tests.support.architectures import VOCABULARY
from tests.support.tiny_models import END, START, save_random

Config = dict[str, Any]

LAYERS = 4
# Longer than the probe at load, which therefore cannot see past it.
WINDOW = 12
# The first pattern that matches the whole key decides.
SIZES = {
    r"vocab_size.*": VOCABULARY,
    r"bos_token_id": START,
    r"(eos|pad)_token_id": END,
    r"num_hidden_layers|num_layers|n_layers?|depth": LAYERS,
    r"hidden_size|n_embd|d_model|lru_width|out_hidden_size": 64,
    r"mamba_d_ssm": 128,
    r"intermediate_size": 256,
    r"index_n_heads": 32,  # With few, its scores tie at zero.
    r".*(intermediate|ffn_hidden)_size.*|block_multiple_of": 64,
    r"hidden_size_per_layer_input|(kv|q)_lora_rank|linear_(key_)?head_dim": 32,
    r"num_heads|mamba_(n|num)_heads": 8,
    r"num_attention_heads|n_heads?|linear_num_(value_)?heads": 4,
    r"num_key_value_heads|kv_n_heads|linear_num_key_heads": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim|.*_rank": 8,
    r".*head_dim|mamba_d_head|.*state_size|mamba_d_state|query_pre_attn_scalar": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|zero_expert_num": 2,
    r"n_shared_experts|n_groups?|num_expert_group|topk_group": 1,
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset": 1,
    r".*(window_pattern|every_n_layers|rope_layer_interval|attention_interval)": 2,
    r"attn_layer_period|layer_group_size|max_window_layers|num_kv_shared_layers": 2,
    r"sliding_window|attention_window_size|.*chunk_size|block_size|floor_scale|index_topk": WINDOW,
    r".*max_position_embeddings|n_positions|max_seq_len|model_max_length": 512,
}
# Its config works these out from the others.
DERIVED = r"qk_head_dim|per_layer_config|full_attn_idxs|moe_layers|moe_layer_end_index"
# A default of None leaves these on, with no size.
SWITCHES = r"sliding_window|top_k_experts|q_lora_rank"


_YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 0.707, "mscale_all_dim": 0.707}
_FACTORS = [1 + i / 4 for i in range(8)]
_LONG_ROPE = {"rope_type": "longrope", "short_factor": _FACTORS, "long_factor": _FACTORS}
_ROPE = {"rope_theta": 10000.0, "original_max_position_embeddings": 128}
# What the hub's models have and mlx-lm insists on, where transformers' default is another or none.
AS_ON_THE_HUB: dict[str, Config] = {
    "apertus": {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "deepseek_v2": {"rope_parameters": _YARN | _ROPE},
    "exaone_moe": {"is_moe_layer": [False, True, True, True]},
    "glm_moe_dsa": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "gpt_bigcode": {"n_inner": 256},
    "mamba2": {"intermediate_size": 128},
    "minimax_m2": {"shared_intermediate_size": 0, "rotary_dim": 16},
    "phimoe": {
        "attention_bias": True,
        "lm_head_bias": True,
        "rope_parameters": _LONG_ROPE | _ROPE | {"short_mscale": 1.2, "long_mscale": 1.2},
    },
    "recurrent_gemma": {"num_key_value_heads": 1},
    "solar_open": {
        "intermediate_size": 256,
        "first_k_dense_replace": 0,
        "partial_rotary_factor": 1,
    },
}


def save_tiny(model_type: str, folder: Path, **overrides: Any) -> Path:
    default = AutoConfig.for_model(model_type)
    keys = _shrunk(default) | AS_ON_THE_HUB.get(model_type, {}) | overrides
    config, file = type(default)(**keys), folder / "config.json"
    save_random(config, folder)
    file.write_text(json.dumps(_with_hub_keys(json.loads(file.read_text()), config)))
    return folder


def _shrunk(default: Any) -> Config:
    keys, layers = default.to_dict(), getattr(default, "num_hidden_layers", None)
    found: Config = {}
    for key, value in keys.items():
        size = next((x for pattern, x in SIZES.items() if re.fullmatch(pattern, key)), None)
        if key in default.sub_configs:
            found[key] = value and _shrunk(getattr(default, key))
        elif re.fullmatch(DERIVED, key) or (value is None and re.fullmatch(SWITCHES, key)):
            continue
        elif key == "layer_types" and "conv_L_cache" in keys:  # The default has no convolution.
            found[key] = ["conv", "full_attention"] * (LAYERS // 2)
        elif key == "layer_types" and set(value or ()) == {"linear_attention"}:
            found[key] = ["linear_attention", "full_attention"] * (LAYERS // 2)
        elif isinstance(value, list) and len(value) == layers:
            found[key] = [4] * LAYERS if "heads" in key else _per_layer(value, size)
        elif size is not None and value != 0 and not isinstance(value, bool | str):
            found[key] = min(size, value or size) if "per_tok" in key else size
    if "pad_token_id" in keys:
        found["pad_token_id"] = END
    if "kv_lora_rank" in keys:  # Latent attention has keys for every head, and derives head_dim.
        found["num_key_value_heads"] = found.get("num_attention_heads")
        found.pop("head_dim", None)
    return found


def _per_layer(values: list[Any], size: int | None) -> list[Any]:
    """Each kind of layer: in turn where they alternate, or else the first kind once."""
    kinds = [size] if size else list(dict.fromkeys(values))
    if len(list(itertools.groupby(values))) > len(kinds):
        return (kinds * LAYERS)[:LAYERS]
    return (kinds + kinds[-1:] * LAYERS)[:LAYERS]


def _with_hub_keys(saved: Config, config: Any) -> Config:
    """A saved config with what the hub's have besides, so that mlx-lm gets a fair trial."""
    if "text_config" in saved:
        text = _with_hub_keys(saved["text_config"], config.text_config)
        return saved | {"text_config": text, "vocab_size": VOCABULARY}
    rope = saved.get("rope_parameters") or {}
    found = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if rope.get("rope_type", "default") != "default":
        found["rope_scaling"] = rope
    if "kv_lora_rank" not in saved:
        found["head_dim"] = 16
    for name in _mlx_keys(saved):
        is_computed = isinstance(getattr(type(config), name, None), property)
        if name not in saved and hasattr(config, name) and not is_computed:
            found[name] = getattr(config, name)
    return found | saved


def _mlx_keys(config: Config) -> list[str]:
    try:
        return [field.name for field in dataclasses.fields(utils._get_classes(config)[1])]
    except (ValueError, SystemExit):  # Only part of a multimodal model, or it needs a package.
        return []
