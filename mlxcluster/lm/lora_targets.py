"""Which layers take LoRA. A layer is named by its canonical path."""

import re
from collections.abc import Iterable, Mapping, Sequence

from mlxcluster.errors import InputError

# By path: (inputs, outputs) of a linear layer, or (experts, inputs, outputs) of routed experts.
Layers = Mapping[str, tuple[int, ...]]

# A projection inside a numbered block of the text model, other than a router of experts.
_IN_A_BLOCK = re.compile(r"(?!.*(vision|visual|audio)).*\.\d+\.(?!(.*\.)?(gate|router)(\.|$))")
_EXPERTS = re.compile(r"\.experts\.\w+_proj$")
_ATTENTION = re.compile(r"attn|attention|\.[qkvo]_proj$")
_MLP = re.compile(r"mlp|feed_forward|ffn|shared_expert|\.(up|down)_proj$")
# One library has no LoRA for these: mlx-lm for MLA's kv_b_proj, transformers for Mamba's dt_proj.
NOT_PORTABLE = ("kv_b_proj", "dt_proj")
_GROUPS = ("attention", "mlp", "experts", "all")


def place(path: str) -> tuple[int, str]:
    """A layer's block, and its path within the block."""
    _, block, within = re.split(r"\.(\d+)\.", path, maxsplit=1)
    return int(block), within


def can_take_lora(path: str) -> bool:
    return bool(_IN_A_BLOCK.match(path))


def is_experts(path: str) -> bool:
    return bool(_EXPERTS.search(path))


def picks_experts(names: Iterable[str]) -> bool:
    return any(name == "all" or "experts" in name.split(".") for name in names)


def trained_layers(
    layers: Layers, targets: Sequence[str], last_blocks: int | None, model: str
) -> Layers:
    if not layers:
        raise InputError(f"{model} has no linear layer for LoRA. Pass --lora-rank 0.")
    first = max(place(path)[0] for path in layers) + 1 - last_blocks if last_blocks else 0
    candidates = [path for path in layers if place(path)[0] >= first]
    where = f"{model} within --lora-layers {last_blocks}" if first > 0 else model
    return {path: layers[path] for path in select_targets(candidates, targets, where)}


def select_targets(layers: Iterable[str], names: Sequence[str], model: str) -> list[str]:
    """The paths that --lora-targets picks."""
    paths = list(layers)
    if not names:
        return [path for path in paths if _is_target(path, "all") and not is_experts(path)]
    for name in names:
        if not _picks_any(paths, name):
            groups = [group for group in _GROUPS if _picks_any(paths, group)]
            modules = sorted({place(path)[1] for path in paths})
            raise InputError(
                f"--lora-targets {name!r:.80} matches no layer of {model}. Pick from the groups "
                f"{', '.join(groups)}, or the layers {', '.join(modules)}."
            )
    return [path for path in paths if any(_is_target(path, name) for name in names)]


def _picks_any(paths: Iterable[str], name: str) -> bool:
    return any(_is_target(path, name) for path in paths)


def _is_target(path: str, name: str) -> bool:
    """Routed experts and layers that are not portable are implied by no other layer's name."""
    within = f".{place(path)[1]}"
    is_named = f".{name}." in f"{within}."
    if path.endswith(NOT_PORTABLE):
        return is_named and name.endswith(NOT_PORTABLE)
    if name == "all":
        return True
    if is_experts(path):
        return is_named and picks_experts([name])
    if name == "attention":
        return bool(_ATTENTION.search(within))
    if name == "mlp":
        return bool(_MLP.search(within)) and not _ATTENTION.search(within)
    return is_named
