"""Tiny Llamas that follow scripts under the real chat templates, which TRL installs."""

import functools
import importlib.util
import itertools
import json
import re
from pathlib import Path

_TRL = importlib.util.find_spec("trl")
TEMPLATES = {
    path.stem: path
    for path in (sorted(Path(_TRL.origin).parent.glob("chat_templates/*.jinja")) if _TRL else [])
}
FAMILIES = ["qwen3", "qwen3_5_think", "llama3_1", "gemma4_v5", "mistral_medium_3_5", "gptoss"]
ENDS = "</s> <|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <|tool_response> <|return|> "
ENDS += "<|call|> <|END_OF_TURN_TOKEN|> <|eot|> <end_of_utterance> </assistant> <|user|> "
ENDS += "<|observation|> <|content_model_end_sampling|> <\uff5cend\u2581of\u2581sentence\uff5c>"
CUES = "①②③④"  # The highest in a prompt picks the script. With none, it is the first.

_CONTROL = re.compile(r"""<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]""")
_NOT_IN_TEMPLATES = ["<s>", "<|constrain|>", "<|python_tag|>"]
_PLAIN_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>", *CUES]  # As Qwen has them.
_PLAIN_TOKENS += ["<tool_response>", "</tool_response>"]
_BITS, _HEAD = 11, 32
_THETA, _LARGE = 1e8, 1000.0


def render(name, chat, tools=None, **variables):
    """transformers' own text."""
    from transformers.utils.chat_template_utils import render_jinja_template

    source = TEMPLATES[name].read_text("utf-8")
    variables = {"bos_token": "<s>", "eos_token": "</s>", **variables}
    return render_jinja_template([chat], tools, chat_template=source, **variables)[0][0]


def written(name, answer, tools=None):
    """What a model writes for this answer, by its template, up to its end token."""
    chat = [{"role": "user", "content": "?"}]
    prompt = render(name, chat, tools, add_generation_prompt=True)
    reasoning = {"thinking": answer["reasoning_content"]} if "reasoning_content" in answer else {}
    text = render(name, [*chat, {"role": "assistant", **answer, **reasoning}], tools)
    if not text.startswith(prompt):
        return None
    return re.split("|".join(map(re.escape, ENDS.split())), text.removeprefix(prompt))[0]


@functools.cache
def _controls():
    texts = (path.read_text("utf-8") for path in TEMPLATES.values())
    return sorted({*ENDS.split(), *_NOT_IN_TEMPLATES, *_CONTROL.findall("".join(texts))})


def save_tokenizer(folder, template="", words=()):
    """It has bytes, the templates' control tokens, and `words`, which only a model can write."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = {word: bytewise.pre_tokenize_str(word)[0][0] for word in words}
    pieces = dict.fromkeys([*sorted(bytewise.alphabet()), *spelled.values()])
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    inner.pre_tokenizer, inner.decoder = bytewise, decoders.ByteLevel()
    inner.add_special_tokens(_controls())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(_PLAIN_TOKENS)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ends = tokenizer.convert_tokens_to_ids(ENDS.split())
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return tokenizer.get_vocab() | {x: inner.token_to_id(piece) for x, piece in spelled.items()}


def scripted(template, scripts, folder):
    """A model that answers with one of these texts and an end token, whatever the temperature."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2 * _HEAD, "intermediate_size": 512, "vocab_size": 1 << _BITS}
    sizes |= {"num_attention_heads": 2, "num_hidden_layers": 2, "max_position_embeddings": 1 << 17}
    config = LlamaConfig(**sizes, rope_theta=_THETA, bos_token_id=None, eos_token_id=None)
    model = LlamaForCausalLM(config)
    chains = [[*_words(script), "</s>"] for script in scripts]
    words = [x for chain in chains for x in chain if x not in (*_controls(), *_PLAIN_TOKENS)]
    ids = save_tokenizer(folder, template, words)
    with torch.no_grad():
        _program(model, [[ids[word] for word in chain] for chain in chains], [ids[x] for x in CUES])
    config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return folder


def _words(script):
    """Short ones, which split the markers that are no tokens, and never the same pair twice."""
    added = "|".join(map(re.escape, [*_controls(), *_PLAIN_TOKENS]))
    words = []
    for i, part in enumerate(re.split(f"({added})", script)):
        text = part
        while text:
            sizes = [len(text)] if i % 2 else range(3, len(text))
            size = next((n for n in sizes if text[:n] not in words), len(text))
            words.append(text[:size])
            text = text[size:]
    assert len(set(itertools.pairwise(words))) == len(words) - 1
    return words


def _program(model, chains, cues):
    """One head of the first layer finds the previous token, and the other the cue. The last layer
    looks up the next token by those and the current one. Tokens are spelled in bits of ±1."""
    import torch

    one, is_cue, cue = 0, 1, 1 + len(cues)
    current, previous, following = (slice(i, i + _BITS) for i in (16, 32, 48))
    bits = (torch.arange(1 << _BITS)[:, None] >> torch.arange(_BITS) & 1) * 2.0 - 1
    for name, weight in model.named_parameters():  # One large feature makes a norm do nothing.
        weight.fill_(_LARGE / (2 * _HEAD) ** 0.5 if "norm" in name else 0)
    embedding = model.model.embed_tokens.weight
    embedding[:, one], embedding[:, current] = _LARGE, bits
    model.lm_head.weight[:, following] = 30 * bits

    attention, half = model.model.layers[0].self_attn, _HEAD // 2
    q, k, v, o = (getattr(attention, f"{x}_proj").weight for x in "qkvo")
    angles = _THETA ** -(torch.arange(12) / half)
    q[:12, one], q[half : half + 12, one] = 0.4 * angles.cos(), -0.4 * angles.sin()
    k[:12, one], q[_HEAD + half - 1, one] = 1 / _LARGE, 0.2
    v[:_BITS, current] = o[previous, :_BITS] = torch.eye(_BITS)
    for i, token in enumerate(cues):
        embedding[token, is_cue + i] = v[_HEAD + i, is_cue + i] = o[cue + i, _HEAD + i] = 1
        k[_HEAD + half - 1, is_cue + i] = i + 1

    mlp, unit = model.model.layers[-1].mlp, 0
    gate = mlp.gate_proj.weight
    for script, chain in enumerate(chains):
        for i, token in enumerate(chain):
            context = list(zip((current, previous), reversed(chain[:i]), strict=False))
            for place, earlier in context:
                gate[unit, place] = bits[earlier]
            if script:
                gate[unit, cue + script - 1] = 2
            else:
                gate[unit, cue : cue + len(cues)] = -2
            gate[unit, one] = (1 - _BITS * len(context) - 2 * bool(script)) / _LARGE
            mlp.down_proj.weight[following, unit] = bits[token] * 4 ** len(context)
            unit += 1
    gate *= 20
    mlp.up_proj.weight[:, one] = 1 / (20 * _LARGE)
