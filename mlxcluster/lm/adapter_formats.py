"""The two formats of a LoRA adapter: PEFT's and mlx-lm's.

           file                       tensors                                        scale
    PEFT   adapter_model.safetensors  base_model.model.PATH.lora_A.weight (r, in)    lora_alpha / r
                                      base_model.model.PATH.lora_B.weight (out, r)
    mlx-lm adapters.safetensors       PATH.lora_a (in, r), PATH.lora_b (r, out)      scale

Routed experts have one `down` (experts, r, in) and `up` (experts, out, r) for the gate and up
projections together, with the gate's outputs first. PEFT folds the experts into the rank. mlx-lm
has a pair for each projection, so both get a copy of `down`.
"""

import math
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.lm.lora_targets import Layers, is_experts, place
from mlxcluster.lm.weight_mapping import to_mlx, to_transformers

Pair = tuple[Host, Host]
# Gives the file's tensor of a name.
Take = Callable[[str], Host]

# The tables are by the start of model_type. Where transformers and mlx-lm keep a block's experts:
_EXPERTS = {
    ("mixtral", "minimax", "phimoe"): (".mlp.experts", ".block_sparse_moe.switch_mlp"),
    ("gpt_oss", "afmoe", "dots1", "muse_spark"): (".experts", ".experts"),
    ("gemma4",): (".experts", ".experts.switch_glu"),
    ("",): (".experts", ".switch_mlp"),
}
_UNGATED_EXPERTS = ("nemotron_h",)
_INTERLEAVED_EXPERTS = ("gpt_oss",)


class Promise(NamedTuple):
    """What an adapter_config.json says that the tensors are."""

    rank: int
    scale: float
    paths: list[str]


def experts_modules(model_type: str) -> tuple[str, str]:
    """How the path of a block's experts ends in transformers, and in mlx-lm."""
    return next(ends for kinds, ends in _EXPERTS.items() if model_type.startswith(kinds))


class PeftFormat:
    FILE = "adapter_model.safetensors"
    PREFIX = "base_model.model."

    def __init__(self, model_type: str, layers: Layers) -> None:
        self._type = model_type
        self._layers = layers

    def config(self, promise: Promise) -> dict[str, Any]:
        paths = [to_transformers(self._type, path) for path in promise.paths]
        linears = [place(path) for path in paths if not is_experts(path)]
        experts = [place(path) for path in paths if is_experts(path)]
        blocks = sorted({block for block, _ in linears})
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": promise.rank,
            "lora_alpha": promise.scale * promise.rank,
            "lora_dropout": 0.0,
            "target_modules": sorted({within for _, within in linears}),
            "layers_to_transform": blocks if blocks and blocks[0] else None,
            "fan_in_fan_out": self._type == "gpt2",
        }
        if experts:  # layers_to_transform does not apply to them.
            config["target_parameters"] = [f"{block}.{within}" for block, within in experts]
        if ".language_model." in paths[0]:
            config["exclude_modules"] = ".*(vision|visual|audio).*"
        return config

    def promise(self, config: dict[str, Any]) -> Promise:
        _require_plain_lora(config)
        blocks = config.get("layers_to_transform")
        blocks = [blocks] if isinstance(blocks, int) else blocks

        def is_adapted(path: str) -> bool:
            if is_experts(path):
                return self._matches(config.get("target_parameters"), path)
            return (
                self._matches(config["target_modules"], path)
                and not self._matches(config.get("exclude_modules"), path)
                and (not blocks or place(path)[0] in blocks)
            )

        rank = int(config["r"])
        scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        return Promise(rank, scale, list(filter(is_adapted, self._layers)))

    def write(self, path: str, pair: Pair, paths: Collection[str]) -> dict[str, Host]:
        down, up = pair
        if is_experts(path):
            if self._is_interleaved(path):
                up = np.stack(np.split(up, 2, 1), 2).reshape(up.shape)
            down = down.reshape(-1, down.shape[-1])
            up = up.transpose(1, 2, 0).reshape(up.shape[1], -1)
        return dict(zip(self._names(path, paths), (down, up), strict=True))

    def read(self, path: str, take: Take, paths: Collection[str]) -> Pair:
        down, up = map(take, self._names(path, paths))
        if is_experts(path):
            experts = self._layers[path][0]
            down = down.reshape(experts, -1, down.shape[-1])
            up = up.reshape(len(up), -1, experts).transpose(2, 0, 1)
            if self._is_interleaved(path):
                up = np.concatenate([up[:, ::2], up[:, 1::2]], 1)
        return down, up

    def _names(self, path: str, paths: Collection[str]) -> list[str]:
        """PEFT wraps the experts once for each parameter, with down_proj outermost."""
        if is_experts(path):
            module, _, parameter = path.rpartition(".")
            is_inner = parameter != "down_proj" and f"{module}.down_proj" in paths
            path = f"{module}.base_layer" if is_inner else module
        path = to_transformers(self._type, path)
        return [f"{self.PREFIX}{path}.lora_{factor}.weight" for factor in "AB"]

    def _is_interleaved(self, path: str) -> bool:
        return self._type.startswith(_INTERLEAVED_EXPERTS) and path.endswith("gate_up_proj")

    def _matches(self, pattern: Any, path: str) -> bool:
        multimodal = path.replace("model.", "model.language_model.", 1)
        spellings = (path, to_transformers(self._type, path), multimodal)
        if isinstance(pattern, str):
            return pattern == "all-linear" or any(re.fullmatch(pattern, x) for x in spellings)
        return any(f".{x}".endswith(f".{name}") for name in pattern or () for x in spellings)


def _require_plain_lora(config: dict[str, Any]) -> None:
    for key in ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens"):
        if config.get(key):
            raise ValueError(f"it sets {key}")
    rewrites_base = ("pissa", "olora", "corda", "loftq", "lora_ga")
    if str(config.get("init_lora_weights")).lower().startswith(rewrites_base):
        raise ValueError("its init_lora_weights changes the base model")
    is_early = re.match(r"0\.(18\.|19\.0)", str(config.get("peft_version")))
    if config.get("target_parameters") and is_early:
        raise ValueError("PEFT before 0.19.1 swapped the inputs and outputs of experts")


class MlxFormat:
    FILE = "adapters.safetensors"
    PREFIX = ""

    def __init__(self, model_type: str, layers: Layers) -> None:
        self._type = model_type
        self._layers = layers
        self._blocks = 1 + max((place(path)[0] for path in layers), default=0)

    def config(self, promise: Promise) -> dict[str, Any]:
        modules = [place(module) for path in promise.paths for module in self._modules(path)]
        return {
            "fine_tune_type": "lora",
            "num_layers": self._blocks - min(block for block, _ in modules),
            "lora_parameters": {
                "rank": promise.rank,
                "scale": promise.scale,
                "dropout": 0.0,
                "keys": sorted({within for _, within in modules}),
            },
        }

    def promise(self, config: dict[str, Any]) -> Promise:
        if (kind := config.get("fine_tune_type", "lora")) != "lora":
            raise ValueError(f"its fine_tune_type is {kind}")
        lora, count = config["lora_parameters"], config["num_layers"]
        first = self._blocks - count if count > 0 else 0

        def is_adapted(path: str) -> bool:
            block, within = place(self._modules(path)[0])
            return block >= first and (not lora.get("keys") or within in lora["keys"])

        paths = list(filter(is_adapted, self._layers))
        return Promise(int(lora["rank"]), float(lora["scale"]), paths)

    def write(self, path: str, pair: Pair, paths: Collection[str]) -> dict[str, Host]:
        down, up = pair if is_experts(path) else (pair[0].T, pair[1].T)
        modules, tensors = self._modules(path), dict[str, Host]()
        for module, part in zip(modules, np.split(up, len(modules), 1), strict=True):
            tensors |= {f"{module}.lora_a": down, f"{module}.lora_b": part}
        return tensors

    def read(self, path: str, take: Take, paths: Collection[str]) -> Pair:
        """Where mlx-lm trained the gate and up projections apart, the pair has twice the rank."""
        downs = [take(f"{module}.lora_a") for module in self._modules(path)]
        ups = [take(f"{module}.lora_b") for module in self._modules(path)]
        if not is_experts(path):
            return downs[0].T, ups[0].T
        if np.array_equal(downs[0], downs[-1]):
            return downs[0], np.concatenate(ups, 1)
        (gate, up), zeros = ups, np.zeros_like(ups[0])
        return np.concatenate(downs, 1), np.block([[gate, zeros], [zeros, up]])

    def _modules(self, path: str) -> list[str]:
        if not is_experts(path):
            return [to_mlx(self._type, path)]
        module, _, parameter = path.rpartition(".")
        ours, theirs = experts_modules(self._type)
        module = to_mlx(self._type, module.removesuffix(ours) + theirs)
        if self._type.startswith(_UNGATED_EXPERTS):
            return [f"{module}.fc2" if parameter == "down_proj" else f"{module}.fc1"]
        parts = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
        return [f"{module}.{part}" for part in parts]
