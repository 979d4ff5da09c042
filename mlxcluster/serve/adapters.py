"""Several LoRA adapters on one base model, in one batch.

A layer holds them all as one adapter, joined along its rank, and `LoraGate` keeps each token's own
part. So launches do not grow with the adapters, but every token pays for the sum of their ranks.
Rank 0 reads the files and sends the weights, so all ranks have the same ones.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mlxcluster.errors import InputError
from mlxcluster.lm import ModelSource, Predictor
from mlxcluster.lm.adapter_formats import Pair
from mlxcluster.lm.adapters import load_adapter, padded, pair_shapes
from mlxcluster.lm.lora_targets import Layers
from mlxcluster.lm.weight_mapping import block_of

Pairs: TypeAlias = dict[str, Pair]  # By layer, with the scale multiplied in.
# All the adapters that a replica is to hold, by id, with None for one that it has already.
Adapters: TypeAlias = dict[int, Pairs | None]


class Version(NamedTuple):
    """An adapter as one checkpoint has it. No two have one id, so none shares a cached prefix."""

    id: int
    checkpoint: str | None  # Such as step-000040, if a run wrote it.
    pairs: Pairs


def read_pairs(source: ModelSource, layers: Layers) -> Pairs:
    assert source.adapter
    adapter = load_adapter(source.adapter, source, layers)
    pairs = {path: (down, up * adapter.scale) for path, (down, up) in adapter.pairs.items()}
    # The gate multiplies by zero, so a NaN would reach the other adapters' tokens.
    if not all(np.isfinite(factor).all() for pair in pairs.values() for factor in pair):
        raise InputError(f"{source.adapter} has weights that are not finite. Serve an earlier one.")
    return pairs


class AdapterStack:
    """The adapters in one stage's layers."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self._held: dict[int, Pairs] = {}
        self._paths: set[str] = set()  # A layer that has had an adapter needs zeros for none.

    def hold(self, adapters: Adapters) -> None:
        xp, stage = self.predictor.xp, self.predictor.stage
        self._held = {
            id_: self._held[id_] if pairs is None else self._own_part(pairs)
            for id_, pairs in adapters.items()
        }
        self._paths.update(*self._held.values())
        layers = stage.model.lora.layers
        for path in self._paths:
            if path not in layers:
                raise InputError(
                    f"{xp.name} cannot adapt {path}. Use the --backend that trained the adapter."
                )
            joined = _joined([pairs.get(path) for pairs in self._held.values()], layers[path])
            stage.model.lora.set(path, *(xp.astype(xp.asarray(x), stage.dtype) for x in joined))

    def _own_part(self, pairs: Pairs) -> Pairs:
        blocks = self.predictor.stage.blocks
        return {path: pair for path, pair in pairs.items() if block_of(path) in blocks}


def _joined(pairs: Sequence[Pair | None], layer: tuple[int, ...]) -> Pair:
    """Each is padded to the largest rank, so that the gate finds them at equal steps."""
    down, up = (np.zeros(shape, np.float32) for shape in pair_shapes(layer, 1))
    rank = max((pair[0].shape[-2] for pair in pairs if pair), default=1)
    downs, ups = zip(*(padded(pair or (down, up), rank) for pair in pairs), strict=True)
    return np.concatenate(downs, -2), np.concatenate(ups, -1)
