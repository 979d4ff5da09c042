"""Language models as segments: the built-in ones from a seed, and others from their files.

What they save is a folder that transformers and mlx-lm load as it stands.
"""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlxcluster.arrays import NUMPY, Host
from mlxcluster.arrays.files import tensor_shapes
from mlxcluster.arrays.streamed import load_tensor, save_streamed
from mlxcluster.errors import InputError
from mlxcluster.lm import ModelSource
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.side_files import save_side_files
from mlxcluster.lm.tuning import LoraTensors
from mlxcluster.lm.weight_mapping import in_files, is_transposed
from mlxcluster.models import byte_tokens, gpt2, llama
from mlxcluster.models.decoder import Decoder, LoraShape, count_targets
from mlxcluster.models.segments import Fetch, SegmentedModel

WEIGHTS = "model.safetensors"
_BYTES = {
    "vocab_size": byte_tokens.VOCABULARY,
    "bos_token_id": byte_tokens.END,
    "eos_token_id": byte_tokens.END,
    "dtype": "float32",
}
BUILT_IN: dict[str, dict[str, Any]] = {
    "gpt2-tiny": {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": 128,
        "n_layer": 4,
        "n_head": 4,
        "layer_norm_epsilon": 1e-5,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
    "moe-tiny": {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.01,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    },
}


@dataclass(frozen=True)
class Language:
    """A model, and how the tensors that it trains go to and from a checkpoint."""

    model: SegmentedModel
    save: Callable[[Fetch, Path], None]
    load: Callable[[Path, str], Host]


def built_in(name: str, tokens: int, seed: int) -> Language:
    """Its context is `tokens`, since it would learn nothing of later positions."""
    is_gpt2 = BUILT_IN[name]["model_type"] == "gpt2"
    context = "n_positions" if is_gpt2 else "max_position_embeddings"
    config: dict[str, Any] = BUILT_IN[name] | _BYTES | {context: tokens}
    if is_gpt2:
        config["n_ctx"] = tokens  # For mlx-lm.

    def describe(folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        byte_tokens.save_tokenizer(folder)

    model = _declare(name, config, tokens, None).model(seed, count_targets)
    return all_weights(model, config["model_type"], describe)


def pretrained(
    source: ModelSource, tokens: int, seed: int, lora: LoraShape | None = None
) -> Language:
    """For sequences of up to `tokens`. With `lora`, the model's own weights are frozen."""
    net = _declare(source.name, source.config, tokens, lora)
    model, read = net.model(seed, count_targets), _reader(source, net)
    if lora is None:
        describe = functools.partial(save_side_files, source, dtype="float32")
        return all_weights(replace(model, initial=read), source.model_type, describe)

    adapter = LoraTensors(net.linears, NUMPY, source, *lora)
    start = adapter.initial(seed)
    tensors = {n: t if n in start else t._replace(role="frozen") for n, t in model.tensors.items()}
    saved = functools.lru_cache(maxsize=1)(lambda folder, _: adapter.load(folder))
    return Language(
        replace(model, tensors=tensors, initial=lambda n: start[n] if n in start else read(n)),
        lambda fetch, folder: adapter.save({name: fetch(name) for name in start}, folder),
        lambda folder, name: saved(folder, folder.stat().st_mtime_ns)[name],
    )


def _declare(name: str, config: Mapping[str, Any], tokens: int, lora: LoraShape | None) -> Decoder:
    kind, net = config["model_type"], Decoder(config, tokens, lora)
    assumed: Mapping[str, tuple[Any, ...]] = gpt2.ASSUMED if kind == "gpt2" else llama.ASSUMED
    try:
        if kind not in ("gpt2", *llama.MODEL_TYPES):
            raise InputError(f"its model_type is {kind}")
        if "quantization" in config or "quantization_config" in config:
            raise InputError("it is quantized")
        if lora and kind == "mixtral":
            raise InputError("its experts take no LoRA")
        for key, values in assumed.items():
            if config.get(key, values[0]) not in values:
                raise InputError(f"its {key} is {config[key]}")
        (gpt2.declare if kind == "gpt2" else llama.declare)(net)
    except InputError as error:
        raise InputError(
            f"{name} cannot be trained layer by layer: {error}. Pass a plain model of type gpt2, "
            f"{', '.join(llama.MODEL_TYPES)}; or pass --algo sft, with --parallel dp or "
            "--fsdp-stage 2."
        ) from None
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{name}'s config.json lacks a size ({error}). Restore it.") from None
    return net


def _reader(source: ModelSource, net: Decoder) -> Fetch:
    """The files are checked now, and read later. An adapter that came with them is fused."""
    stored = {
        in_files(source.model_type, key): (file, key, shape)
        for file in source.weight_files
        for key, shape in tensor_shapes(file).items()
    }
    for name, tensor in net.tensors.items():
        found = stored.get(in_files(source.model_type, name))
        if ".lora_" not in name and (found is None or found[2] != tensor.shape):
            raise InputError(
                f"{source.name} has no {name} of shape {list(tensor.shape)}, which its "
                "config.json calls for. Restore its files."
            )
    adapter = load_adapter(source.adapter, source, net.linears) if source.adapter else None

    def read(name: str) -> Host:
        file, key, _ = stored[in_files(source.model_type, name)]
        weight = load_tensor(file, key).astype(np.float32, copy=False)
        if adapter and (pair := adapter.pairs.get(name.removesuffix(".weight"))):
            change = (adapter.scale * pair[1] @ pair[0]).astype(np.float32)
            return weight + (change.T if is_transposed(source.model_type, name) else change)
        return weight

    return read


def all_weights(
    model: SegmentedModel, model_type: str, describe: Callable[[Path], None]
) -> Language:
    """`describe` writes the files that go beside the weights."""
    names = {in_files(model_type, name): name for name in model.tensors}

    def save(fetch: Fetch, folder: Path) -> None:
        describe(folder)
        shapes = {key: model.tensors[name].shape for key, name in names.items()}
        save_streamed(folder / WEIGHTS, shapes, lambda key: fetch(names[key]))

    def load(folder: Path, name: str) -> Host:
        return load_tensor(folder / WEIGHTS, in_files(model_type, name))

    return Language(model, save, load)
