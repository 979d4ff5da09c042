"""The architectures whose prompts can be shared, as the names of their parts."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """A stack of pre-norm blocks, each a token mixer and an MLP. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    position_table: str | None = None  # Without one, positions are rotary.
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    # Within a block:
    mixer_norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    # Within attention:
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    qk_norms: tuple[str, str] | None = None
    out: str = "o_proj"


_LLAMA = Family()
_FAMILIES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": replace(_LLAMA, qk_norms=("q_norm", "k_norm")),
    "lfm2": Family(
        final_norm="model.embedding_norm",
        mixer_norm="operator_norm",
        mlp_norm="ffn_norm",
        mlp="feed_forward",
        qk_norms=("q_layernorm", "k_layernorm"),
        out="out_proj",
    ),
    "gpt2": Family(
        embedding="transformer.wte",
        position_table="transformer.wpe",
        blocks="transformer.h",
        final_norm="transformer.ln_f",
        mixer_norm="ln_1",
        attention="attn",
        mlp_norm="ln_2",
        qkv=("c_attn",),
        out="c_proj",
    ),
}


def family_of(config: dict[str, Any]) -> Family | None:
    """None also for variants that only differ on long inputs, which a short probe would miss."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    depends_on_length = rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope")
    slides = config.get("use_sliding_window") or "sliding_attention" in (
        config.get("layer_types") or ()
    )
    return None if depends_on_length or slides else _FAMILIES.get(config["model_type"])


def head_features(config: dict[str, Any]) -> int:
    width = config.get("hidden_size") or config["n_embd"]
    return config.get("head_dim") or width // (
        config.get("num_attention_heads") or config["n_head"]
    )
