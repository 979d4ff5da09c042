"""A model as one GGUF file, written with llama.cpp's own `gguf` library.

The library knows the container, the tensors' names and the quantization. What is left is each
architecture's hyperparameters and the few layouts in which llama.cpp differs.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.arrays.streamed import LazyTensor, RowReader
from mlxcluster.errors import InputError
from mlxcluster.lm.chat import ChatEncoder
from mlxcluster.lm.model_config import config_for_both, windowed_layers
from mlxcluster.lm.source import ModelSource, read_json
from mlxcluster.lm.weight_mapping import Tensors, is_transposed

KINDS = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0"}
_MODEL_TYPES = ("gpt2", "lfm2", "llama", "qwen2", "qwen3")
# llama.cpp takes these for granted.
_ASSUMED = {
    "hidden_act": "silu",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "partial_rotary_factor": 1,
    "rope_traditional": False,
    "conv_bias": False,
}


def unsupported_part(source: ModelSource) -> str | None:
    """What keeps `write_gguf` from writing this model, if anything."""
    config = config_for_both(source.config)
    if source.model_type not in _MODEL_TYPES:
        return "architecture"
    if windowed_layers(config):
        return "sliding_window"
    if _rope(source)["rope_type"] not in ("default", "llama3"):
        return "rope_scaling"
    if not _pre_tokenizer(source):
        return "tokenizer"
    return next((key for key, x in _ASSUMED.items() if config.get(key, x) != x), None)


def write_gguf(
    path: Path, weights: Tensors, source: ModelSource, chats: ChatEncoder, kind: str
) -> Tensors:
    """Returns the weights as llama.cpp will read them, so that their rounding can be measured."""
    architecture = gguf.MODEL_ARCH[source.model_type.upper()]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_name(Path(source.name).name)
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if kind == "fp32" else f"MOSTLY_{KINDS[kind]}"]
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    blocks = _add_hyperparameters(writer, source, weights)
    _add_tokenizer(writer, source, chats)

    names, rounded = gguf.get_tensor_name_map(architecture, blocks), {}
    for name, weight in weights.items():
        laid_out = _laid_out(source, name, weight)
        stored_as = _precision(name, laid_out.shape, kind)
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if theirs is None:
            raise InputError(f"llama.cpp has no place for {name}. Drop --format gguf.")
        writer.add_tensor(theirs, _Streamed(laid_out, stored_as), raw_dtype=stored_as)
        if is_transposed(source.model_type, name):
            rounded[name] = _rounded(laid_out, stored_as).view(np.transpose)
        else:  # Each row is rounded on its own, so their order does not matter.
            rounded[name] = _rounded(weight, stored_as)
    for name, tensor in _rope_factors(source):
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rounded


class _Streamed:
    """What the library's writer needs of an array. It is read only as it is written."""

    def __init__(self, tensor: LazyTensor, stored_as: Any) -> None:
        self._tensor, self._stored_as = tensor, stored_as
        self.shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored_as)
        self.dtype, self.nbytes = np.dtype(np.uint8), math.prod(self.shape)

    def tofile(self, file: BinaryIO) -> None:
        for chunk in self._tensor.chunks():
            file.write(_encoded(chunk, self._stored_as).tobytes())


def _encoded(rows: Host, stored_as: Any) -> Host:
    return gguf.quants.quantize(np.array(rows, np.float32, order="C"), stored_as)


def _rounded(tensor: LazyTensor, stored_as: Any) -> LazyTensor:
    def round_(rows: Host) -> Host:
        return gguf.quants.dequantize(_encoded(rows, stored_as), stored_as)

    if isinstance(read := tensor.read, RowReader):
        return LazyTensor(tensor.shape, "float32", RowReader(lambda x: round_(read.rows(x))))
    return LazyTensor(tensor.shape, "float32", lambda: round_(tensor.read()))


def _laid_out(source: ModelSource, name: str, weight: LazyTensor) -> LazyTensor:
    """As llama.cpp has it."""
    if source.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
        # llama.cpp rotates neighbouring features, and transformers the two halves of a head.
        features = config_for_both(source.config)["head_dim"]
        order = np.arange(weight.shape[0]).reshape(-1, 2, features // 2).swapaxes(1, 2).ravel()
        return LazyTensor(weight.shape, weight.dtype, lambda: weight.read()[order])
    if is_transposed(source.model_type, name):
        return weight.view(np.transpose)
    return weight.view(lambda x: x.squeeze(1)) if len(weight.shape) == 3 else weight


def _precision(name: str, shape: tuple[int, ...], kind: str) -> Any:
    if len(shape) < 2 or name.endswith(("wpe.weight", "conv.conv.weight")):
        kind = "fp32"
    elif kind == "q8_0" and shape[-1] % 32:
        kind = "fp16"
    return gguf.GGMLQuantizationType[KINDS[kind]]


def _add_hyperparameters(writer: Any, source: ModelSource, weights: Tensors) -> int:
    config = config_for_both(source.config)
    blocks = config["num_hidden_layers"]
    heads = config["num_attention_heads"]
    first_mlp = next(
        w for n, w in weights.items() if n.endswith(("up_proj.weight", "w1.weight", "c_fc.bias"))
    )
    writer.add_block_count(blocks)
    writer.add_context_length(source.context_tokens)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(first_mlp.shape[0])
    writer.add_head_count(heads)
    if source.model_type == "gpt2":
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
        return blocks
    kv_heads = config.get("num_key_value_heads") or heads
    if source.model_type == "lfm2":  # No heads marks a convolution.
        kv_heads = [
            kv_heads * (f"model.layers.{i}.self_attn.q_proj.weight" in weights)
            for i in range(blocks)
        ]
        writer.add_shortconv_l_cache(config["conv_L_cache"])
    writer.add_head_count_kv(kv_heads)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps") or config["norm_eps"])
    writer.add_rope_freq_base(_rope(source)["rope_theta"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config["head_dim"])
    return blocks


def _rope(source: ModelSource) -> dict[str, Any]:
    config = config_for_both(source.config)
    scaling = config.get("rope_scaling") or {}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    return {**scaling, "rope_type": kind, "rope_theta": config.get("rope_theta", 10000.0)}


def _rope_factors(source: ModelSource) -> Iterator[tuple[str, Host]]:
    """Llama 3 slows its long wavelengths down. llama.cpp takes that as a divisor for each."""
    if (rope := _rope(source))["rope_type"] == "llama3":
        features = config_for_both(source.config)["head_dim"]
        wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, features, 2) / features)
        turns = rope["original_max_position_embeddings"] / wavelengths
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        yield "rope_freqs.weight", (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def _pre_tokenizer(source: ModelSource) -> str | None:
    """llama.cpp's name for the way that this tokenizer splits text before its merges."""
    path = source.tokenizer_folder / "tokenizer.json"
    tokenizer = read_json(path) if path.exists() else {}
    steps = json.dumps(tokenizer.get("pre_tokenizer"))
    if tokenizer.get("model", {}).get("type") == "BPE" and '"ByteLevel"' in steps:
        if '"Split"' not in steps:
            return "smollm" if '"Digits"' in steps else "gpt-2"
        for digits, name in ((r"\\p{N}{1,3}", "llama-bpe"), (r"\\p{N}", "qwen2")):
            if steps.count('"Split"') == 1 and rf"\\p{{L}}+|{digits}| ?" in steps:
                return "lfm2" if source.model_type == "lfm2" else name
    return None


def _add_tokenizer(writer: Any, source: ModelSource, chats: ChatEncoder) -> None:
    tokenizer, types = read_json(source.tokenizer_folder / "tokenizer.json"), gguf.TokenType
    known = {id_: (text, types.NORMAL) for text, id_ in tokenizer["model"]["vocab"].items()}
    for token in tokenizer["added_tokens"]:
        known[token["id"]] = (
            token["content"],
            types.CONTROL if token["special"] else types.USER_DEFINED,
        )
    tokens = [known.get(i, (f"[PAD{i}]", types.UNUSED)) for i in range(source.config["vocab_size"])]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(source))
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    vocabulary = gguf.SpecialVocab(source.tokenizer_folder, load_merges=True)
    base = gguf.SpecialVocab(source.folder)  # An adapter has no config.json to name them in.
    vocabulary.special_token_ids = base.special_token_ids | vocabulary.special_token_ids
    own = base.chat_template if source.chat_template is None else source.chat_template
    vocabulary.chat_template = own or None
    # llama.cpp stops at three tokens: the end of the text, of a turn and of a message.
    ends = zip(("eos", "eot", "eom"), _end_tokens(chats), strict=False)
    vocabulary.special_token_ids |= dict(ends)
    vocabulary.add_to_gguf(writer, quiet=True)


def _end_tokens(chats: ChatEncoder) -> list[int]:
    """The tokenizer's own, then those that the template writes after a turn, then the others."""
    tokenizer = chats.tokenizer
    after = "".join(chats.template.after_turn(has_calls=calls) for calls in (False, True))
    own = [tokenizer.eos_token] if tokenizer.end_tokens else []
    likely = [*own, *tokenizer.encode_escaped(after), *sorted(tokenizer.stop_tokens)]
    ends = dict.fromkeys([*likely, *sorted(tokenizer.end_tokens)])
    return [token for token in ends if token in tokenizer.end_tokens]
