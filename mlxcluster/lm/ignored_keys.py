"""Config keys that change a model in one library, and that the other ignores.

For a key that it does not read, mlx-lm assumes what the architecture's first models had, which is
transformers' default. So transformers parses the config twice, whole and without those keys, and
the two must be equal.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from mlxcluster.lm.model_config import ALIASES, Config, parsed_by_transformers, windowed_layers

WINDOW_KEYS = {"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"}
_MAKE_LAYER_TYPES = {"global_attn_every_n_layers", "max_window_layers", "sliding_window_pattern"}
_HARMLESS = re.compile(
    r"""
    # They serve initialization, training or generation, or parts that are not loaded.
      .*(dropout|pdrop|jitter_noise|token_id|loss_coef|mtp|nextn|init).* | summary_.*
    | linear_(a_log|dt)_.* | time_step_(floor|max|min|scale) | rescale_prenorm_residual
    | output_router_logits | num_logits_to_keep | max_position_embeddings | max_seq_len
    # They choose among kernels.
    | use_(cache|mambapy|mamba_kernels|associative_scan) | pretraining_tp | (mamba_)?chunk_size
    | .*_in_fp32 | reorder_and_upcast_attn | mamba_ssm_cache_dtype | moe_shared_expert_overlap
    # They show in the tensors, which are checked.
    | tie_word_embeddings | \w*bias | (qk_|v_|linear_)?head_dim | num_key_value_heads | q_lora_rank
    | linear_(num_heads|conv_kernel_dim) | intermediate_size | (mamba_)?expand | lru_width
    | per_layer_config | mlp_layer_types
    # It is checked key by key.
    | rope_parameters
    """,
    re.VERBOSE,
)
TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")
# The form of GELU is corrected on MLX.
_SYNONYMS = {"swish": "silu", "vision": None} | dict.fromkeys(TANH_GELUS, "gelu")
# With more than one expert, mlx-lm routes these otherwise than transformers does.
_OTHER_ROUTING = {"jamba": "num_experts", "ernie4_5_moe": "moe_num_experts"}


def ignored_by_mlx(config: Config, read: Collection[str]) -> list[str]:
    """`config` is a text model's, from `config_for_both`. mlx-lm reads the keys in `read`."""
    from transformers import PreTrainedConfig

    if not (whole := parsed_by_transformers(config)):
        return []
    kind, read = config["model_type"], set(read)
    for aliases in (ALIASES.get(kind, {}), whole.attribute_map):
        read.update(*(pair for pair in aliases.items() if not read.isdisjoint(pair)))
    is_plain = set(config.get("layer_types") or ()) <= {"full_attention", "sliding_attention"}
    if not (windowed := windowed_layers(config)) and is_plain:
        read |= WINDOW_KEYS
    if kind == "exaone4":  # Its pattern was made from them, layer by layer.
        read.add("layer_types")
    if "layer_types" in read:
        read |= _MAKE_LAYER_TYPES
    own_keys = set(dir(type(whole))).intersection(vars(whole)).difference(dir(PreTrainedConfig()))
    unread = {key for key in own_keys - read if not _HARMLESS.fullmatch(key)}
    hidden = unread | {alias for alias, key in whole.attribute_map.items() if key in unread}
    assumed = parsed_by_transformers({k: v for k, v in config.items() if k not in hidden})
    keys = [key for key in sorted(unread) if _value(whole, key) != _value(assumed, key)]
    if windowed and "sliding_window" not in read:
        keys.append("sliding_window")
    if kind in _OTHER_ROUTING and config[_OTHER_ROUTING[kind]] > 1:
        keys.append(_OTHER_ROUTING[kind])
    if kind == "minicpm3" and config["tie_word_embeddings"]:  # It scales only an untied head.
        keys.append("dim_model_base")
    return keys + _ignored_rope_keys(config, read)


def ignored_by_transformers(config: Config) -> list[str]:
    """Mostly keys of mlx-lm's own, which its Llama and the models derived from it read."""
    if config["model_type"] == "phimoe" and config.get("num_experts_per_tok", 2) != 2:
        return ["num_experts_per_tok"]
    if config["model_type"] not in ("llama", "mistral", "mixtral", "qwen2", "phi3", "smollm3"):
        return []
    keys = ["rope_traditional"] if config.get("rope_traditional") else []
    if config["model_type"] == "llama" and "sliding_attention" in (config.get("layer_types") or ()):
        keys.append("layer_types")
    return keys


def _ignored_rope_keys(config: Config, read: set[str]) -> list[str]:
    rope = config.get("rope_parameters")
    if not rope or "rope_theta" not in config:
        return ["rope_parameters"] if rope and "rope_parameters" not in read else []
    assumed = {
        "rope_theta": 10000,
        "rope_local_base_freq": config["rope_theta"],
        "partial_rotary_factor": 0.5 if config["model_type"] == "recurrent_gemma" else 1,
    }
    keys = [key for key, x in assumed.items() if key not in read and config.get(key, x) != x]
    is_scaled = (config.get("rope_scaling") or {}).get("rope_type", "default") != "default"
    return keys + ["rope_scaling"] * (is_scaled and "rope_scaling" not in read)


def _value(parsed: Any, key: str) -> Any:
    value = json.loads(json.dumps(getattr(parsed, key, None), default=str))  # Tuples are lists.
    return _SYNONYMS.get(value, value) if isinstance(value, str) else value
