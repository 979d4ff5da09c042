"""A model that a command only samples from or scores with, whole on each rank or split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mlxcluster.algorithms.nodes import Measurement, MemorySettings, node_probe
from mlxcluster.algorithms.replica import Replica
from mlxcluster.algorithms.rings import lay_out_model
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.arrays import Backend
from mlxcluster.arrays.random import Stream
from mlxcluster.collectives import Group
from mlxcluster.lm import Sampling, load_predictor
from mlxcluster.lm.footprint import Demand
from mlxcluster.settings import setting


@dataclass(frozen=True, kw_only=True)
class PredictorSettings(MemorySettings):
    """Ranks."""

    parallel: Literal["auto", "dp", "pipeline"] = setting(
        "auto",
        "dp gives each rank the whole model, and pipeline some of its layers. auto is dp if the "
        "model fits on every rank, and else the fastest split that fits.",
    )


class FleetPredictor:
    """Constructing it is a collective. Use the model inside `replica.ring.lead`."""

    def __init__(
        self,
        demand: Demand,
        settings: PredictorSettings,
        dtype: str,
        xp: Backend,
        group: Group,
        measured: Measurement,
    ) -> None:
        group.agree({"--parallel": settings.parallel})
        how = ParallelSettings(parallel=settings.parallel)
        layout = lay_out_model(demand, how, dtype, node_probe(group, xp, measured))
        layout.require_room(group.rank)
        self.replica = replica = Replica(layout, group)
        blocks, ends = replica.holding.blocks, replica.holding.ends
        self.predictor = load_predictor(demand.source, xp, dtype, blocks, ends=ends)
        self.predictor.join(replica.ring)
        self.budget = replica.budget(self.predictor)
        replica.check(self.predictor)

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        streams: Sequence[Sequence[Stream]],
        sampling: Sampling,
    ) -> list[list[list[int]]]:
        """For as many prompts at a time as there is memory for."""
        found: list[list[list[int]]] = []
        longest, each = max(map(len, prompts)), len(streams[0])

        def sample_more() -> None:
            _, rows = self.budget.to_sample(longest, sampling.max_tokens, len(prompts) * each)
            some = slice(len(found), len(found) + max(1, rows // each))
            found.extend(self.predictor.sample(prompts[some], streams[some], sampling))

        while len(found) < len(prompts):
            self.budget.shrinking("sampling", sample_more)
        return found
