"""Whether mlx-lm and transformers compute one model, where each runs only some of its layers.

No rank of such a ring has logits of its own to compare. So two neighbours run one and the same
block, for which both already have the shards. If there is none, the check is left out.
"""

import gc
import itertools

import numpy as np

from mlxcluster.inference.ring import Ring
from mlxcluster.lm.predictor import Predictor
from mlxcluster.lm.probe import TOLERANCE, gap, long_probe, random_hidden
from mlxcluster.lm.stage import Stage
from mlxcluster.lm.weight_mapping import block_of

_ROWS = 8


def libraries_differ(ring: Ring, stage: Stage, tokens: int) -> str | None:
    """All the ring's ranks call this. Says how the libraries differ within that many tokens."""
    if ring.size < 2:
        return None
    stages = enumerate(ring.gather((stage.xp.name, _units_at_hand(stage))))
    for (before, (ours, here)), (after, (theirs, there)) in itertools.pairwise(stages):
        if ours != theirs and (common := set(here) & set(there)):
            unit = stage.units[max(common)]
            takes_part = ring.place in (before, after)
            outputs = ring.gather(_output(stage, unit, tokens) if takes_part else None)
            gc.collect()
            found = gap(np.array(outputs[before]), np.array(outputs[after]))
            if found <= TOLERANCE[stage.dtype]:
                return None
            return (
                f"mlx-lm and transformers compute layer {unit.start} of {stage.source.name} "
                f"differently, by {found:.1%} of its spread. Pass --backend torch, since "
                "transformers defines the model."
            )
    return None


def _units_at_hand(stage: Stage) -> list[int]:
    absent = (shard for shard in stage.source.shards if not shard.path.exists())
    lacking = {block_of(key) for shard in absent for key in shard.tensors()}
    return [i for i, unit in enumerate(stage.units) if lacking.isdisjoint(unit)]


def _output(own: Stage, unit: range, tokens: int) -> list[list[float]]:
    """For the last tokens, with the weights of the files. In float32, what the blocks add."""
    xp, row = own.xp, long_probe(own, tokens)
    stage = Predictor(own.source, xp, own.dtype, unit, ends=False).stage
    x_nd = random_hidden(stage, "libraries", len(row))
    with xp.inference():
        y_nd, _ = stage.forward([row], xp.astype(xp.asarray(x_nd), own.dtype))
        y_nd = xp.to_host(xp.astype(y_nd[-_ROWS:], "float32"))
    return (y_nd - (own.dtype == "float32") * x_nd[-_ROWS:]).tolist()
