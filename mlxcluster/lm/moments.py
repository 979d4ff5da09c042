"""The optimizer's moments in a checkpoint of format 1, which has one library's own names."""

from collections.abc import Collection
from pathlib import Path

from mlxcluster.arrays import Backend
from mlxcluster.lm.backend import load_model
from mlxcluster.lm.source import find_model, read_json
from mlxcluster.lm.weight_mapping import WITH_RENAMED_LAYERS, Tensors, canonical, in_hub_layout


def canonical_moments(
    folder: Path, stored: Tensors, wanted: Collection[str], model: str | None, xp: Backend
) -> Tensors:
    """What the mapping does not know, the base `model` converts on the backend that wrote it."""
    if not (folder / "config.json").exists():  # An adapter does not say its architecture.
        kinds = ["", *WITH_RENAMED_LAYERS]
        kind = max(kinds, key=lambda kind: sum(canonical(kind, name) in wanted for name in stored))
        return {canonical(kind, name): tensor for name, tensor in stored.items()}
    kind = read_json(folder / "config.json").get("model_type", "")
    mapped = in_hub_layout(kind, stored, are_weights=False)
    found = {canonical(kind, name): tensor for name, tensor in mapped.items()}
    if not model or all(name in wanted for name in found):
        return found
    weights = load_model(find_model(model), xp, "float32", frozen=False)
    return weights.from_native(stored) | found
