"""Tensor names and layouts.

The canonical tensors are those of a model's hub repo, without a multimodal layout's prefix. Each
library converts them itself, so this file only has to undo what the libraries write otherwise:
mlx-lm's converted models, and experts as transformers holds them in memory.
"""

import operator
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlxcluster.arrays.streamed import LazyTensor, concatenate

Tensors = dict[str, LazyTensor]


class _Stacked(NamedTuple):
    """How a hub repo keeps all of a block's experts in two tensors."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    transposed: bool = False  # As (expert, in, out).
    interleaved: bool = False


# Each table is by the start of model_type.
# The others have a tensor for each expert and projection.
_STACKED_EXPERTS = {
    "qwen3_5_moe": _Stacked(),
    "gemma4": _Stacked(),
    "granitemoe": _Stacked("input_linear.weight", "output_linear.weight"),
    "llama4": _Stacked(transposed=True),
    "gpt_oss": _Stacked(transposed=True, interleaved=True),
}
_MIXTRAL_LIKE = ("mixtral", "minimax", "phimoe")
_MIXTRAL_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
# From a library's name to the hub's.
_RENAMED = {
    _MIXTRAL_LIKE: [(r"\.mlp\.router\.", ".mlp.gate."), (r"\.mlp\.", ".block_sparse_moe.")],
    ("granitemoe",): [(r"\.router\.weight", ".router.layer.weight")],
    (*_MIXTRAL_LIKE, "lfm2_moe"): [(rf"(?<=\d\.){a}", b) for a, b in _MIXTRAL_NAMES.items()],
    ("gpt_neox",): [(r"^(model\.embed_out|lm_head)", "embed_out")],
    ("nemotron_h",): [
        (r"switch_mlp\.fc1", "switch_mlp.up_proj"),
        (r"switch_mlp\.fc2", "switch_mlp.down_proj"),
    ],
    ("laguna",): [
        (r"\.gate\.proj\.", ".gate."),
        (r"\.gate\.e_score", ".experts.e_score"),
    ],
    ("gpt2",): [(r"^(model|transformer)\.", "")],
    ("qwen3_5", "gemma4", "gemma3n"): [
        (r"^language_model\.model\.", "model.language_model."),
        (r"^language_model\.lm_head\.", "lm_head."),
    ],
}
# mlx-lm adds 1 to these.
_ZERO_CENTRED = ("qwen3_next", "qwen3_5")
_NORM = re.compile(r"(input_layernorm|post_attention_layernorm|model\.norm|[qk]_norm)\.weight$")
# Both libraries hold these text models inside a multimodal one, and mlx-lm alone the others.
_MULTIMODAL = ("gemma3", "gemma3n", "gemma4", "gemma4_unified", "mistral3")
_MULTIMODAL_IN_MLX = re.compile(r"qwen3_5.*|.*[_-]vl(_moe)?|kimi_k(25|3)|llama4|llava|pixtral")
# Where a library names layers otherwise: from the hub's part of a path to its own.
_IN_MLX = {
    "gpt2": {"transformer.": "model."},
    "gptj": {"transformer.": "model."},
    "gpt_neox": {"gpt_neox.layers.": "model.h.", "gpt_neox.": "model."},
    "lfm2_moe": {f"feed_forward.{w}": f"feed_forward.{x}" for x, w in _MIXTRAL_NAMES.items()},
}
_IN_TRANSFORMERS = {
    "exaone": {
        "transformer.h.": "model.layers.",
        ".attn.attention.": ".self_attn.",
        ".out_proj": ".o_proj",
        ".c_fc_0": ".gate_proj",
        ".c_fc_1": ".up_proj",
        ".c_proj": ".down_proj",
    },
    "laguna": {".shared_expert.": ".shared_experts."},
    "nemotron_h": {"backbone.": "model."},
}
WITH_RENAMED_LAYERS = (*_IN_MLX, *_IN_TRANSFORMERS)
HEAD = re.compile(r"(lm_head|embed_out)\.weight")
EMBEDDING = re.compile(r"\w+\.(embed_tokens|embed_in|wte|embeddings|word_embeddings)\.weight")
# Buffers in transformers. mlx-lm has no such notion, and would train them.
BUFFERS = re.compile(r"\.(e_score_correction_bias|expert_bias|layer_scalar|act_fn\.(beta|eps))$")
# What lies in the files and is never loaded: old GPT-2's causal mask, RoPE's frequencies, towers
# for other modalities, and layers that predict further tokens.
UNUSED = re.compile(r"\.attn\.(masked_)?bias$|\.inv_freq$|vision|visual|audio|multi_modal|^mtp\.")


def canonical(model_type: str, name: str) -> str:
    """For the name of a tensor or a module in a file, or in either library."""
    name = re.sub(r"^model\.language_model\.", "model.", name).removeprefix("language_model.")
    name = _from_library(model_type, name)
    is_bare = model_type == "gpt2" and not name.startswith(("transformer.", "lm_head"))
    return f"transformer.{name}" if is_bare else name


def block_of(name: str) -> int | None:
    """The number of the block that a tensor or a module belongs to."""
    return int(found[1]) if (found := re.search(r"\.(\d+)\.", name)) else None


def to_mlx(model_type: str, path: str) -> str:
    """mlx-lm's path for a module."""
    is_wrapped = model_type in _MULTIMODAL or _MULTIMODAL_IN_MLX.fullmatch(model_type)
    path = _replaced(path, _IN_MLX.get(model_type, {}))
    return f"language_model.{path}" if is_wrapped else path


def to_transformers(model_type: str, path: str) -> str:
    """A module's path in the model that `AutoModelForCausalLM` gives."""
    path = _replaced(path, _IN_TRANSFORMERS.get(model_type, {}))
    return re.sub(r"^model\.", "model.language_model.", path) if model_type in _MULTIMODAL else path


def _replaced(path: str, parts: dict[str, str]) -> str:
    for old, new in parts.items():
        path = path.replace(old, new, 1)
    return path


def in_files(model_type: str, name: str) -> str:
    """The name in a weights file that both libraries read: mlx-lm wants GPT-2's unprefixed."""
    return name.removeprefix("transformer.") if model_type == "gpt2" else name


def is_transposed(model_type: str, name: str) -> bool:
    """Whether the canonical weight of a linear layer, or of each expert, is (in, out)."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        stacked = _stacked_experts(model_type)
        return bool(stacked and stacked.transposed)
    return model_type == "gpt2" and bool(re.search(r"\.c_(attn|fc|proj)\.weight$", name))


def in_hub_layout(model_type: str, stored: Tensors, *, are_weights: bool = True) -> Tensors:
    """Tensors that either library wrote, as the hub has them. Moments are not `are_weights`."""
    tensors = {_renamed(model_type, name): tensor for name, tensor in stored.items()}
    # torch keeps a depthwise convolution's one input channel in the middle, and MLX last.
    convolutions = [
        name
        for name, tensor in tensors.items()
        if re.search(r"conv(_?1d)?\.weight$", name) and tensor.shape[2:] == (1,)
    ]
    is_mlx_gpt2 = model_type == "gpt2" and any(name.startswith("model.") for name in stored)
    for name, tensor in tensors.items():
        if name in convolutions or (is_mlx_gpt2 and is_transposed(model_type, name)):
            tensors[name] = _transposed(tensor)
        elif convolutions and are_weights and model_type.startswith(_ZERO_CENTRED):
            tensors[name] = _minus_one(tensor) if _NORM.search(name) else tensor
    _join_latent_attention(tensors)
    if model_type == "granitemoehybrid":
        _join_granite_mlp(tensors)
    if stacked := _stacked_experts(model_type):
        _stack_experts(tensors, stacked)
    else:
        _unstack_experts(tensors, is_numbered=model_type.startswith((*_MIXTRAL_LIKE, "lfm2_moe")))
    return tensors


def _stacked_experts(model_type: str) -> _Stacked | None:
    return next((x for kind, x in _STACKED_EXPERTS.items() if model_type.startswith(kind)), None)


def _from_library(model_type: str, name: str) -> str:
    for table in (_IN_MLX, _IN_TRANSFORMERS):
        name = _replaced(name, {own: hub for hub, own in table.get(model_type, {}).items()})
    return name


def _renamed(model_type: str, name: str) -> str:
    for kinds, rules in _RENAMED.items():
        if model_type.startswith(kinds):
            for pattern, replacement in rules:
                name = re.sub(pattern, replacement, name)
    if model_type == "gemma3":  # The older form, which alone both libraries read.
        name = re.sub(r"^model\.language_model\.", "model.language_model.model.", name)
        name = re.sub(r"^lm_head\.", "language_model.lm_head.", name).removeprefix("model.")
    return _from_library(model_type, name)


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return tensor.view(lambda x: x.swapaxes(-1, -2))


def _minus_one(tensor: LazyTensor) -> LazyTensor:
    return replace(tensor, dtype="float32", read=lambda: tensor.read().astype(np.float32) - 1)


def _matches(pattern: str, tensors: Tensors) -> Iterator[re.Match[str]]:
    return filter(None, map(re.compile(pattern).fullmatch, list(tensors)))


def _join_latent_attention(tensors: Tensors) -> None:
    """mlx-lm splits MLA's kv_b_proj by head, into its keys' part and its values'."""
    for name, path in (found.group(0, 1) for found in _matches(r"(.+)\.embed_q\.weight", tensors)):
        keys, values = _transposed(tensors.pop(name)), tensors.pop(f"{path}.unembed_out.weight")
        by_head = concatenate([keys, values], 1)
        tensors[f"{path}.kv_b_proj.weight"] = by_head.view(lambda x: x.reshape(-1, x.shape[-1]))


def _join_granite_mlp(tensors: Tensors) -> None:
    """mlx-lm gives Granite 4's dense models the MLP of Llama."""
    for path in (found[1] for found in _matches(r"(.+)\.mlp\.gate_proj\.weight", tensors)):
        gate, up, down = (tensors.pop(f"{path}.mlp.{x}_proj.weight") for x in _GATE_UP_DOWN)
        tensors[f"{path}.shared_mlp.input_linear.weight"] = concatenate([gate, up], 0)
        tensors[f"{path}.shared_mlp.output_linear.weight"] = down


_GATE_UP_DOWN = ("gate", "up", "down")
_MLX_EXPERTS = r"(.+?)\.(switch_mlp|experts\.switch_glu|experts)\.(\w+_proj)\.(weight|bias)"


def _unstack_experts(tensors: Tensors, *, is_numbered: bool) -> None:
    for found in _matches(r"(.+\.experts)\.gate_up_proj", tensors):
        both, path = tensors.pop(found[0]), found[1]
        tensors[f"{path}.gate_proj.weight"] = both.view(lambda x: np.split(x, 2, 1)[0])
        tensors[f"{path}.up_proj.weight"] = both.view(lambda x: np.split(x, 2, 1)[1])
    for found in _matches(r".+\.experts\.(up|down)_proj", tensors):
        tensors[f"{found[0]}.weight"] = tensors.pop(found[0])
    for found in _matches(_MLX_EXPERTS, tensors):
        stack, (path, _, projection, leaf) = tensors.pop(found[0]), found.groups()
        projection = _MIXTRAL_NAMES[projection] if is_numbered else projection
        for e in range(stack.shape[0]):
            tensors[f"{path}.experts.{e}.{projection}.{leaf}"] = stack.view(operator.itemgetter(e))


def _stack_experts(tensors: Tensors, hub: _Stacked) -> None:
    for found in _matches(r"(.+\.experts)\.0\.(\w+_proj\.weight)", tensors):
        path, leaf = found.groups()
        experts: list[LazyTensor] = []
        while expert := tensors.pop(f"{path}.{len(experts)}.{leaf}", None):
            experts.append(expert.view(lambda x: x[None]))
        tensors[f"{path}.{leaf}"] = concatenate(experts, 0)
    for found in _matches(r"(.+)\.experts\.gate_up_proj", tensors):
        tensors[f"{found[1]}.{hub.gate_up}"] = tensors.pop(found[0])
        tensors[f"{found[1]}.{hub.down}"] = tensors.pop(f"{found[1]}.experts.down_proj")
    for found in _matches(_MLX_EXPERTS, tensors):
        path, module, projection, leaf = found.groups()
        if projection != "gate_proj":
            continue
        gate, up, down = (
            tensors.pop(f"{path}.{module}.{part}_proj.{leaf}") for part in _GATE_UP_DOWN
        )
        both = _interleaved(gate, up) if hub.interleaved else concatenate([gate, up], 1)
        for name, tensor in ((hub.gate_up, both), (hub.down, down)):
            if leaf == "bias":
                tensors[f"{path}.{name}_bias"] = tensor
            else:
                tensors[f"{path}.{name}"] = _transposed(tensor) if hub.transposed else tensor


def _interleaved(gate: LazyTensor, up: LazyTensor) -> LazyTensor:
    pairs = concatenate([part.view(lambda x: x[:, :, None]) for part in (gate, up)], 2)
    return pairs.view(lambda x: x.reshape(len(x), -1, *x.shape[3:]))
