"""The sizes of any language model's parts, from its config and its files' headers alone."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlxcluster.arrays.streamed import LazyTensor
from mlxcluster.errors import InputError
from mlxcluster.lm.cut import units_of
from mlxcluster.lm.delta_rule import CHUNK
from mlxcluster.lm.lora_targets import Layers, can_take_lora, trained_layers
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.quantized_tensors import QuantizedTensor, swapped
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weight_mapping import UNUSED, block_of, is_transposed

_PACKED_BYTES = {"uint8": 1, "uint32": 4}  # In a format that only its quantizer reads.
_EXPERTS = re.compile(r"(.+?)\.(?:experts\.(?:\d+\.)?|(?<=moe\.)(?=(?:in|out)put_linear))(\w+)")
_DOWN = ("w2", "output_linear")
_WIDTH, _HEADS = ("hidden_size", "n_embd", "d_model"), ("num_attention_heads", "n_head", "n_heads")
_RECURRENT = ("conv", "linear_attention", "mamba")
# What a backward pass keeps for each feature that enters or leaves a linear layer. Set a little
# above what both backends take on a CPU.
_KEPT_PER_FEATURE = 1.4


@dataclass(frozen=True)
class Part:
    """Blocks that cannot be cut apart or, with no blocks, the embedding and the head."""

    blocks: range
    shapes: Mapping[str, tuple[int, ...]]
    weight_bytes: int
    multiplied: float = 0.0  # The weights that a token is multiplied by.
    activations: float = 0.0  # The elements that a backward pass holds for a token.
    token_bytes: int = 0  # Of the KV cache.
    sequence_bytes: int = 0  # Of recurrent states.
    layers: Layers = field(default_factory=dict)  # Those that can take LoRA.
    recurrent: int = 0  # How many of its blocks have no attention scores.
    chunk_bytes: int = 0  # That the delta rule's backward pass works in, for a chunk of a row.


@dataclass(frozen=True)
class Sizes:
    ends: Part
    units: list[Part]
    width: int = 0
    heads: int = 0
    # Gemma 3n's and 4's blocks get an embedding each, so every stage holds the ends.
    blocks_read_ends: bool = False

    @property
    def weight_bytes(self) -> int:
        return sum(part.weight_bytes for part in (self.ends, *self.units))

    @property
    def copied_bytes(self) -> int:
        """What each stage after the first holds of the ends."""
        return self.blocks_read_ends * self.ends.weight_bytes

    def lora_weights(self, settings: ModelSettings) -> dict[str, int]:
        """How many each adapted layer has. Only a loaded model can tell that a target is wrong."""
        layers = {path: shape for unit in self.units for path, shape in unit.layers.items()}
        with contextlib.suppress(InputError):
            layers = dict(trained_layers(layers, settings.lora_targets, settings.lora_layers, ""))
        return {
            path: math.prod(experts) * settings.lora_rank * (inputs + outputs)
            for path, (*experts, inputs, outputs) in layers.items()
        }


def measure(source: ModelSource, dtype: str) -> Sizes:
    config, item_bytes = source.text_config, np.dtype(dtype).itemsize
    by_block: dict[int | None, dict[str, Any]] = defaultdict(dict)
    for name, tensor in ModelFiles(source).tensors.items():
        if not UNUSED.search(name):
            by_block[block_of(name)][name] = tensor
    stored = max(block or 0 for block in by_block) + 1
    depth = min(stored, _first(config, "num_hidden_layers", "n_layer") or stored)
    width, heads = _first(config, *_WIDTH), _first(config, *_HEADS)
    kinds = config.get("layer_types") or ()
    experts = _first(config, "num_local_experts", "num_experts", "n_routed_experts")
    routed = (_first(config, "num_experts_per_tok", "top_k_experts") or 1) / (experts or 1)

    def part(blocks: range) -> Part:
        tensors = {n: x for block in blocks or [None] for n, x in by_block[block].items()}
        multiplied = features = 0.0
        for name, tensor in tensors.items():
            if len(tensor.shape) > 1 and not name.endswith(("scales", "biases", "bias")):
                *stacked, outputs, inputs = tensor.shape
                used = math.prod(stacked) * (routed if stacked or ".experts." in name else 1)
                multiplied += used * inputs * outputs
                features += used * (inputs + outputs)
        recurrent = sum(kind in _RECURRENT for kind in kinds[blocks.start : blocks.stop])
        return Part(
            blocks,
            {name: tensor.shape for name, tensor in tensors.items()},
            sum(_bytes_of(tensor, item_bytes) for tensor in tensors.values()),
            multiplied,
            _KEPT_PER_FEATURE * features,
            item_bytes * (len(blocks) - recurrent) * _cached_features(config, heads),
            4 * recurrent * _state_features(config, width),
            _lora_layers(source.model_type, tensors),
            recurrent,
            4 * bool(recurrent) * _chunk_features(config),
        )

    reads_ends = bool(config.get("hidden_size_per_layer_input"))
    return Sizes(part(range(0)), [*map(part, units_of(config, depth))], width, heads, reads_ends)


def _bytes_of(tensor: LazyTensor, item_bytes: int) -> int:
    if isinstance(tensor, QuantizedTensor):
        return tensor.packed_bytes()
    return math.prod(tensor.shape) * _PACKED_BYTES.get(tensor.dtype, item_bytes)


def _lora_layers(model_type: str, tensors: Mapping[str, LazyTensor]) -> Layers:
    """As in `LoraLayers.layers`, except that Mixtral's experts keep their name in the files."""
    layers: dict[str, tuple[int, ...]] = {}
    # By mixture and projection: the experts, their inputs and their outputs.
    mixtures: dict[str, dict[str, list[int]]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if len(tensor.shape) < 2 or not name.endswith((".weight", "_proj")):
            continue
        *stacked, outputs, inputs = swapped(tensor.shape, is_transposed(model_type, name))
        if found := _EXPERTS.match(name):
            projection = "down_proj" if found[2] in _DOWN else found[2]
            mixtures[found[1]].setdefault(projection, [0, inputs, outputs])[0] += math.prod(stacked)
        elif not stacked:
            layers[name.removesuffix(".weight")] = inputs, outputs
    for path, projections in mixtures.items():
        if down := projections.pop("down_proj", None):
            count, inner, width = layers[f"{path}.experts.down_proj"] = tuple(down)
            outputs = sum(shape[2] for shape in projections.values())
            first = "up_proj" if outputs == inner else "gate_up_proj"
            layers[f"{path}.experts.{first}"] = count, width, outputs
    return {path: shape for path, shape in layers.items() if can_take_lora(path)}


def head_features(config: Mapping[str, Any]) -> int:
    return config.get("head_dim") or _first(config, *_WIDTH) // (_first(config, *_HEADS) or 1)


def _cached_features(config: Mapping[str, Any], heads: int) -> int:
    if config.get("kv_lora_rank"):  # Latent attention, which transformers caches expanded.
        return heads * sum(config.get(f"{x}_head_dim", 0) for x in ("qk_nope", "qk_rope", "v"))
    return 2 * (_first(config, "num_key_value_heads") or heads) * head_features(config)


def _state_features(config: Mapping[str, Any], width: int) -> int:
    matrix = math.prod(_delta_state(config))
    return matrix or 2 * width * (_first(config, "mamba_d_state", "state_size") or 2)


def _delta_state(config: Mapping[str, Any]) -> tuple[int, int, int]:
    """Linear attention's heads, and the features of a key and of a value."""
    return (
        _first(config, "linear_num_value_heads", "linear_num_heads"),
        _first(config, "linear_key_head_dim", "linear_head_dim"),
        _first(config, "linear_value_head_dim", "linear_head_dim"),
    )


def _chunk_features(config: Mapping[str, Any]) -> int:
    """Copies of a state, of a chunk's tokens and of their pairs: a little above what MLX takes."""
    heads, key, value = _delta_state(config)
    per_key = 88 if "linear_head_dim" in config else 12  # Kimi's has a decay for each feature.
    return heads * (8 * key * value + CHUNK * (per_key * key + 12 * value + 14 * CHUNK))


def _first(config: Mapping[str, Any], *keys: str) -> int:
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)
