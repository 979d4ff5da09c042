"""Write the table in docs/language-models.md from the architectures that the tests cover.

python -m scripts.models_table
"""

import re
from pathlib import Path

from tests.support.architectures import ARCHITECTURES, CONFIGS

PAGE = Path(__file__).resolve().parents[1] / "docs/language-models.md"
HEADER = "| Architecture | `model_type` | Tested with |\n"
# By a config key that turns the feature on.
FEATURES = {
    "vision_config": "a vision tower, which is left alone",
    "num_experts_per_tok": "experts",
    "linear_num_key_heads": "gated delta layers",
    "conv_L_cache": "convolutions",
    "kv_lora_rank": "latent attention",
    "sliding_window": "a sliding window",
    "num_kv_shared_layers": "layers that share keys",
    "hidden_size_per_layer_input": "per-layer inputs",
    "rope_scaling": "scaled RoPE",
    "partial_rotary_factor": "partial RoPE",
    "no_rope_layers": "layers without RoPE",
    "n_positions": "learned positions",
    "residual_multiplier": "its multipliers",
    "tie_word_embeddings": "a tied head",
}


def row(family: str) -> str:
    config = CONFIGS[family]
    keys = config.get("text_config", {}) | config
    features = "; ".join(text for key, text in FEATURES.items() if keys.get(key))
    return f"| {ARCHITECTURES[family]} | `{config.get('model_type', family)}` | {features} |\n"


def page() -> str:
    table = HEADER + "|---|---|---|\n" + "".join(map(row, ARCHITECTURES))
    text, count = re.subn(re.escape(HEADER) + r"(\|.*\n)*", table, PAGE.read_text("utf-8"))
    assert count == 1, f"{PAGE} has lost its table"
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
