"""Where mlx-lm spells a model differently from transformers, whose spelling is ours."""

import re
from typing import Any

_PREFIXES = {"gpt2": ("transformer.", "model.")}
# Each permutation is its own inverse.
_AXES = {
    "gpt2": (re.compile(r"\.c_(attn|fc|proj)\.weight$"), (1, 0)),
    "lfm2": (re.compile(r"\.conv\.conv\.weight$"), (0, 2, 1)),
}


def to_mlx(model_type: str, name: str) -> str:
    ours, theirs = _PREFIXES.get(model_type, ("", ""))
    return theirs + name.removeprefix(ours) if name.startswith(ours) else name


def from_mlx(model_type: str, name: str) -> str:
    ours, theirs = _PREFIXES.get(model_type, ("", ""))
    return ours + name.removeprefix(theirs) if name.startswith(theirs) else name


def swapped_axes(model_type: str, name: str) -> tuple[int, ...] | None:
    """The permutation between the two layouts of this tensor, if they differ."""
    pattern, axes = _AXES.get(model_type, (None, None))
    return axes if pattern and pattern.search(name) else None


def in_files(model_type: str, name: str) -> str:
    """The name in a weights file that both libraries read: mlx-lm wants GPT-2's unprefixed."""
    return name.removeprefix("transformer.") if model_type == "gpt2" else name


def from_files(model_type: str, name: str) -> str:
    """Ours, for a name in a weights file that either library wrote."""
    name = from_mlx(model_type, name)
    is_bare = model_type == "gpt2" and not name.startswith(("transformer.", "lm_head."))
    return f"transformer.{name}" if is_bare else name


def config_for_both(config: dict[str, Any]) -> dict[str, Any]:
    """A config with the keys that mlx-lm needs and transformers 5 no longer writes.

    Without `rope_theta`, mlx-lm would fall back on its default in silence.
    """
    extra: dict[str, Any] = {}
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:
        extra["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            extra["rope_scaling"] = rope
    if config["model_type"] == "gpt2":
        extra["n_ctx"] = config.get("n_positions")
    if config["model_type"] == "gpt_neox" and rope:
        extra["rotary_emb_base"] = rope["rope_theta"]
        extra["rotary_pct"] = rope.get("partial_rotary_factor", 1.0)
    if config["model_type"] == "qwen3_moe":
        extra["num_experts"] = config.get("num_local_experts")
    if config["model_type"] == "lfm2":
        extra["block_dim"] = config.get("hidden_size")
    if config["model_type"] in ("llama", "qwen2"):
        extra["tie_word_embeddings"] = False
    return extra | config
