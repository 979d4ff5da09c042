"""Small random models, built and saved by transformers, so that they are real in all but size."""

import copy
import json
import re
import shutil

from tests.support.architectures import ARCHITECTURES as ARCHITECTURES
from tests.support.architectures import CONFIGS, VOCABULARY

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
START, END = 256, 257
# Ends in the generation config alone: enough of them that random completions differ in length.
MORE_ENDS = list(range(0, 30))
FAMILIES = ["llama", "qwen2", "qwen3", "lfm2", "gpt2", "gemma2"]
STYLES = ["transformers", "hub"]
# Keys of the hub's configs that transformers does not know, and would only pass through.
_HUB_ONLY = ("block_dim", "block_ff_dim", "n_ctx")


def build(family, folder, saved_as="float32", style="transformers", **overrides):
    """Both styles hold the same model: as transformers 5 saves it, or as its hub repo has it.

    In a multimodal layout, `overrides` go to the text model.
    """
    from transformers import AutoConfig

    keys = {"model_type": family, **copy.deepcopy(CONFIGS[family])}
    text = keys.get("text_config", keys)
    text.update(vocab_size=VOCABULARY, bos_token_id=START, eos_token_id=END, pad_token_id=END)
    text.update(overrides)
    if "rope_parameters" in overrides:
        text.pop("rope_theta", None)
    known = {key: value for key, value in keys.items() if key not in _HUB_ONLY}
    config = AutoConfig.for_model(**copy.deepcopy(known))
    model = save_random(config, folder, saved_as, chat=family != "gpt2")
    if style == "hub":
        _save_as_on_the_hub(model, keys | {"torch_dtype": saved_as}, folder)
    return folder


def sharded(folder, out):
    """A copy with the shards model-N for each block, and model-ends for the rest."""
    import ml_dtypes  # noqa: F401
    from safetensors.numpy import load_file, save_file

    shutil.copytree(folder, out, ignore=shutil.ignore_patterns("model*"))
    tensors = load_file(folder / "model.safetensors")
    blocks = {name: re.search(r"\.(\d+)\.", name) for name in tensors}
    index = {name: f"model-{x[1] if x else 'ends'}.safetensors" for name, x in blocks.items()}
    for file in set(index.values()):
        own = {name: x for name, x in tensors.items() if index[name] == file}
        save_file(own, out / file, {"format": "pt"})
    text = json.dumps({"metadata": {}, "weight_map": index})
    (out / "model.safetensors.index.json").write_text(text)
    return out


def save_random(config, folder, saved_as="float32", chat=True):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    model = auto.from_config(config)
    with torch.no_grad():  # Large enough that a wrong position, bias or norm shows in the logits.
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.15)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                buffer.add_(torch.randn_like(buffer) * 0.15)
    model.to(getattr(torch, saved_as)).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, *MORE_ENDS]}))
    _tokenizer(chat).save_pretrained(folder)
    return model


def _save_as_on_the_hub(model, keys, folder):
    """transformers itself writes the hub's tensors, one for each expert, but for these two."""
    from safetensors.torch import save_file

    config = {"architectures": [type(model).__name__], **keys}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    as_in_memory = {"gpt2": model.base_model, "qwen3_5_moe": model}
    if part := as_in_memory.get(keys["model_type"]):
        save_file(part.state_dict(), folder / "model.safetensors", {"format": "pt"})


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
