"""Language models that are defined here: the built-in ones, and Mixtral from its files.

What they save is a folder that transformers and mlx-lm load as it stands.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mlxcluster.arrays.streamed import load_tensor, save_streamed
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError
from mlxcluster.lm import ModelSource
from mlxcluster.lm.all_weights import fused_weights
from mlxcluster.lm.datum import Datum
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.side_files import save_side_files
from mlxcluster.lm.weight_mapping import in_files
from mlxcluster.models import byte_tokens, gpt2, mixtral
from mlxcluster.models.decoder import NO_TARGET, Decoder, TokenBatch, count_targets, padded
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


class Language(Protocol):
    """A segmented model, its batches, and how what it trains goes to and from a checkpoint."""

    model: SegmentedModel

    def batch(self, data: Sequence[Datum]) -> Any: ...
    def tokens(self, batch: Any) -> int: ...
    def save(self, fetch: Fetch, folder: Path) -> None: ...
    def saved(self, folder: Path) -> Fetch: ...
    def check_fleet(self, group: Group) -> None: ...

    def check_start(self) -> None:
        """Called only on the rank that reads the weights of step 0."""


@dataclass
class Defined:
    """A `Language` whose weights all train. `describe` writes the files that go beside them."""

    model: SegmentedModel
    describe: Callable[[Path], None]
    model_type: str = ""

    def batch(self, data: Sequence[Datum]) -> Any:
        return padded(data)

    def tokens(self, batch: TokenBatch) -> int:
        """A row's padding follows its last target."""
        lengths = np.arange(1, batch.targets_bt.shape[1] + 1)
        return int(np.where(batch.targets_bt == NO_TARGET, 0, lengths).max(axis=1).sum())

    def save(self, fetch: Fetch, folder: Path) -> None:
        self.describe(folder)
        names = {in_files(self.model_type, name): name for name in self.model.tensors}
        shapes = {key: self.model.tensors[name].shape for key, name in names.items()}
        save_streamed(folder / WEIGHTS, shapes, lambda key: fetch(names[key]))

    def saved(self, folder: Path) -> Fetch:
        return lambda name: load_tensor(folder / WEIGHTS, in_files(self.model_type, name))

    def check_fleet(self, group: Group) -> None:
        """Nothing to check, since it is written once for all backends."""

    def check_start(self) -> None:
        """Nor here, since it is causal as written."""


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

    net = Decoder(config, tokens)
    (gpt2 if is_gpt2 else mixtral).declare(net)
    return Defined(net.model(seed, count_targets), describe, config["model_type"])


def stored_mixtral(source: ModelSource, tokens: int) -> Language:
    """For sequences of up to `tokens`. The files are checked now, and read later."""
    if reason := mixtral.unsupported(source.config, tokens):
        raise InputError(
            f"ep takes only a plain Mixtral, and not {source.name}: {reason}. "
            "Pass --parallel pipeline or fsdp."
        )
    files = ModelFiles(source)
    net = Decoder(files.source.config, tokens)
    try:
        mixtral.declare(net)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(
            f"{source.name}'s config.json lacks a size ({error}). Restore it."
        ) from None
    for name, tensor in net.tensors.items():
        if name not in files.tensors or files.tensors[name].shape != tensor.shape:
            raise InputError(
                f"{source.name} has no {name} of shape {list(tensor.shape)}, which its "
                "config.json calls for. Restore its files."
            )
    linears = {
        name.removesuffix(".weight"): (tensor.shape[1], tensor.shape[0])
        for name, tensor in net.tensors.items()
        if ".self_attn." in name
    }
    model = replace(net.model(0, count_targets), initial=fused_weights(files, linears))
    return Defined(model, functools.partial(save_side_files, files.source, dtype="float32"))
