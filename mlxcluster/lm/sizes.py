"""How much memory a model's parts will take, read from its files' headers."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from safetensors import SafetensorError, safe_open

from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.families import head_features
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.stage import block_of

# Old files hold GPT-2's causal mask and RoPE's frequencies, which nothing loads.
_UNUSED = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$")
_PACKED_BYTES = {"U8": 1, "U32": 4}  # Quantized weights keep their size in any dtype.


@dataclass(frozen=True)
class Sizes:
    ends_bytes: int  # The embedding and the head.
    block_bytes: list[int]
    token_bytes: list[int]  # Of each block's KV cache.


def measure(source: ModelSource, dtype: str) -> Sizes:
    config, item_bytes = source.config, 4 if dtype == "float32" else 2
    weights: Counter[int | None] = Counter()
    for path in source.weight_files:
        try:
            with safe_open(path, "np") as file:
                parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                for name, part in parts.items():
                    is_tied = name == "lm_head.weight" and config.get("tie_word_embeddings")
                    if not (is_tied or _UNUSED.search(name)):
                        each = _PACKED_BYTES.get(part.get_dtype(), item_bytes)
                        weights[block_of(name)] += math.prod(part.get_shape()) * each
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"Cannot read {path}: {first_line(error)}. Restore the file."
            ) from error

    blocks = config.get("num_hidden_layers") or config["n_layer"]
    heads = config.get("num_key_value_heads") or config.get("num_attention_heads")
    attention = 2 * (heads or config["n_head"]) * head_features(config)
    kinds = config.get("layer_types") or ["attention"] * blocks
    features = [config["hidden_size"] if kind == "conv" else attention for kind in kinds]
    return Sizes(
        weights[None], [weights[i] for i in range(blocks)], [n * item_bytes for n in features]
    )
