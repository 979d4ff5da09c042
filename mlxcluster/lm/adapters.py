"""LoRA adapters on disk, in PEFT's format and mlx-lm's.

           file                       tensors                                        scale
    PEFT   adapter_model.safetensors  base_model.model.PATH.lora_A.weight (r, in)    lora_alpha / r
                                      base_model.model.PATH.lora_B.weight (out, r)
    mlx-lm adapters.safetensors       PATH.lora_a (in, r), PATH.lora_b (r, out)      scale

Each reads its own keys of adapter_config.json and skips the other's, so one folder serves both.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.arrays.files import load_tensors, save_tensors
from mlxcluster.errors import InputError
from mlxcluster.lm.side_files import save_overrides
from mlxcluster.lm.source import ADAPTER_CONFIG, ModelSource, read_json
from mlxcluster.lm.weight_mapping import to_mlx, to_transformers

PEFT_FILE = "adapter_model.safetensors"
MLX_FILE = "adapters.safetensors"

Linears = Mapping[str, tuple[int, int]]


@dataclass(frozen=True)
class Adapter:
    """Adds `scale * up @ down` to each linear layer that it has a pair for."""

    pairs: dict[str, tuple[Host, Host]]  # down (r, in) and up (out, r), by path
    rank: int
    scale: float


def save_adapter(adapter: Adapter, source: ModelSource, folder: Path) -> None:
    peft: dict[str, Host] = {}
    mlx: dict[str, Host] = {}
    for path, (down, up) in adapter.pairs.items():
        peft.update(zip(_peft_names(source, path), (down, up), strict=True))
        mlx.update(zip(_mlx_names(source, path), (down.T, up.T), strict=True))
    in_block = sorted({place(path)[1] for path in adapter.pairs})
    blocks = sorted({place(path)[0] for path in adapter.pairs})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "r": adapter.rank,
        "lora_alpha": adapter.scale * adapter.rank,
        "lora_dropout": 0.0,
        "target_modules": in_block,
        "layers_to_transform": blocks if blocks[0] else None,
        "fan_in_fan_out": source.model_type == "gpt2",
        "fine_tune_type": "lora",
        "num_layers": blocks[-1] + 1 - blocks[0],
        "lora_parameters": {
            "rank": adapter.rank,
            "scale": adapter.scale,
            "dropout": 0.0,
            "keys": in_block,
        },
    }
    folder.mkdir()
    save_tensors(folder / PEFT_FILE, peft)
    save_tensors(folder / MLX_FILE, mlx)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
    save_overrides(source, folder)


def load_adapter(folder: Path, source: ModelSource, linears: Linears) -> Adapter:
    """Exactly the tensors that the config promises, or an error: both libraries accept less."""
    config = read_json(folder / ADAPTER_CONFIG)
    is_peft = (folder / PEFT_FILE).exists()
    file = folder / (PEFT_FILE if is_peft else MLX_FILE)
    if not file.exists():
        raise InputError(f"{folder} holds neither {PEFT_FILE} nor {MLX_FILE}.")
    try:
        rank, scale, paths = (_peft_plan if is_peft else _mlx_plan)(config, linears)
    except (KeyError, TypeError, ValueError, ZeroDivisionError, re.error) as error:
        raise InputError(
            f"{folder / ADAPTER_CONFIG} is not that of a plain LoRA ({error})."
        ) from None

    # Writers differ in the prefix of a multimodal model's text model.
    tensors, pairs = {_unprefixed(name): x for name, x in load_tensors(file).items()}, {}
    for path in paths:
        names = _peft_names(source, path) if is_peft else _mlx_names(source, path)
        names = _unprefixed(names[0]), _unprefixed(names[1])
        if missing := [name for name in names if name not in tensors]:
            raise InputError(
                f"{file} lacks {missing[0]}. It is incomplete, or is for a model that mlx-lm "
                "and transformers name differently: then use the --backend that trained it."
            )
        down, up = (tensors.pop(name).astype(np.float32) for name in names)
        pairs[path] = down, up = (down, up) if is_peft else (down.T, up.T)
        if (down.shape, up.shape) != ((rank, linears[path][0]), (linears[path][1], rank)):
            raise InputError(f"{file} does not fit {source.name}: {path} has other shapes.")
    if tensors or not pairs:
        found = f"{min(tensors)}, which is no" if tensors else "no"
        raise InputError(f"{file} holds {found} LoRA on a linear layer of {source.name}'s blocks.")
    return Adapter(pairs, rank, scale)


def _peft_plan(config: dict[str, Any], linears: Linears) -> tuple[int, float, list[str]]:
    for key in ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens"):
        if config.get(key):
            raise ValueError(f"it sets {key}")
    rewrites_base = ("pissa", "olora", "corda", "loftq", "lora_ga")
    if str(config.get("init_lora_weights")).lower().startswith(rewrites_base):
        raise ValueError("its init_lora_weights changes the base model")

    def matches(pattern: Any, path: str) -> bool:
        if isinstance(pattern, str):
            return pattern == "all-linear" or bool(re.fullmatch(pattern, path))
        return any(f".{path}".endswith(f".{name}") for name in pattern or ())

    layers = config.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else layers
    paths = [
        path
        for path in linears
        if matches(config["target_modules"], path)
        and not matches(config.get("exclude_modules"), path)
        and (not layers or place(path)[0] in layers)
    ]
    rank = int(config["r"])
    return (
        rank,
        config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank),
        paths,
    )


def _mlx_plan(config: dict[str, Any], linears: Linears) -> tuple[int, float, list[str]]:
    if (kind := config.get("fine_tune_type", "lora")) != "lora":
        raise ValueError(f"its fine_tune_type is {kind}")
    lora, count = config["lora_parameters"], config["num_layers"]
    first = max(place(path)[0] for path in linears) + 1 - count if count > 0 else 0
    paths = [
        path
        for path in linears
        if place(path)[0] >= first and (not lora.get("keys") or place(path)[1] in lora["keys"])
    ]
    return int(lora["rank"]), float(lora["scale"]), paths


def place(path: str) -> tuple[int, str]:
    """A layer's block, and its path within the block."""
    _, block, within = re.split(r"\.(\d+)\.", path, maxsplit=1)
    return int(block), within


def _unprefixed(name: str) -> str:
    return name.replace("language_model.", "", 1)


def _peft_names(source: ModelSource, path: str) -> tuple[str, str]:
    path = to_transformers(source.model_type, path)
    return f"base_model.model.{path}.lora_A.weight", f"base_model.model.{path}.lora_B.weight"


def _mlx_names(source: ModelSource, path: str) -> tuple[str, str]:
    path = to_mlx(source.model_type, path)
    return f"{path}.lora_a", f"{path}.lora_b"
