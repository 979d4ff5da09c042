"""A Qwen2 with random weights and its tokenizer, made with no framework and no download."""

import json
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

_KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
_KEYS += ["num_attention_heads", "num_key_value_heads"]
QWEN_0_5B = dict(zip(_KEYS, (151936, 896, 4864, 24, 14, 2), strict=True))
SMALL = dict(zip(_KEYS, (8192, 256, 1024, 4, 4, 2), strict=True))
# Heads of 64 and widths in multiples of 128, which the fused kernels need.
TINY = dict(zip(_KEYS, (512, 128, 256, 2, 2, 1), strict=True))

_START, _END = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder: str, shape: Mapping[str, int]) -> None:
    Path(folder).mkdir()
    end_token = _write_tokenizer(Path(folder), shape["vocab_size"])
    config = {
        "model_type": "qwen2",
        "architectures": ["Qwen2ForCausalLM"],
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        "eos_token_id": end_token,
        **shape,
    }
    Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
    random, tensors = np.random.default_rng(0), {}
    for name, dimensions in _tensor_shapes(shape).items():
        # Each layer keeps the size of its input, so that an error in any of them shows.
        noise = random.standard_normal(dimensions, np.float32) * dimensions[-1] ** -0.5
        tensors[f"model.{name}"] = (noise + ("norm" in name)).astype(ml_dtypes.bfloat16)
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def _tensor_shapes(shape: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    vocabulary, width, inner, layers, heads, kv_heads = (shape[key] for key in _KEYS)
    block: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (width,),
        "self_attn.o_proj.weight": (width, width),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (inner, width),
        "mlp.up_proj.weight": (inner, width),
        "mlp.down_proj.weight": (width, inner),
    }
    for name, count in {"q": heads, "k": kv_heads, "v": kv_heads}.items():
        block[f"self_attn.{name}_proj.weight"] = (count * width // heads, width)
        block[f"self_attn.{name}_proj.bias"] = (count * width // heads,)
    blocks = {f"layers.{i}.{name}": x for i in range(layers) for name, x in block.items()}
    return {"embed_tokens.weight": (vocabulary, width), **blocks, "norm.weight": (width,)}


def _write_tokenizer(folder: Path, size: int) -> int:
    """Text is encoded a byte at a time, and the other ids decode to words. Gives the end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), _START, _END]
    pieces += [f"\u0120w{i}" for i in range(len(pieces), size)]  # U+0120 stands for a space.
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_START, _END])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": _END, "pad_token": _END, "unk_token": None, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    return pieces.index(_END)
