"""Small random models, built and saved by transformers, so that they are real in all but size."""

import json

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# With tools, a date and a switch. As Qwen3's does, it keeps the reasoning of the last turn alone.
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% if dated %}{{ strftime_now('%Y-%m-%d') }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)
START, END, VOCABULARY = 256, 257, 300
# Ends in the generation config alone: enough of them that random completions differ in length.
MORE_ENDS = list(range(0, 30))

_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_CONFIGS = {
    "llama": {**_SIZES, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "qwen2": {**_SIZES, "tie_word_embeddings": True},
    "qwen3": {**_SIZES, "head_dim": 16},
    "lfm2": {
        **_SIZES,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_multiple_of": 32,
        "conv_bias": True,
    },
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "mistral": {**_SIZES, "sliding_window": 32},
    "gemma2": {**_SIZES, "head_dim": 8, "query_pre_attn_scalar": 8},
}
SHARED_PROMPT_FAMILIES = ["llama", "qwen2", "qwen3", "lfm2", "gpt2"]
FAMILIES = [*SHARED_PROMPT_FAMILIES, "gemma2"]


def build(family, folder, saved_as="float32", **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    ids = {
        "vocab_size": VOCABULARY,
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    config = AutoConfig.for_model(family, **{**_CONFIGS[family], **ids, **overrides})
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # Large enough that a wrong position, bias or norm shows in the logits.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
    model.to(getattr(torch, saved_as)).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, *MORE_ENDS]}))
    _tokenizer(chat=family != "gpt2").save_pretrained(folder)
    return folder


def _tokenizer(chat):
    """One token per byte. As in many chat models, the pad token is the end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    # llama.cpp insists on a merge, so there is one, of two bytes that no text holds.
    pieces = [*alphabet, "<|im_start|>", "<|im_end|>", "ÿþ"]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("ÿ", "þ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", pad_token="<|im_end|>"
    )
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    return tokenizer
