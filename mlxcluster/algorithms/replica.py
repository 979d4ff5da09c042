"""`Replica`: one rank's place in the layout of a language model."""

from collections.abc import Callable
from typing import TypeVar

from mlxcluster.algorithms.layout import RingLayout, schedule_of
from mlxcluster.cluster import telemetry
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError
from mlxcluster.inference.decoder import Caching
from mlxcluster.inference.ring import Ring
from mlxcluster.lm.budget import Budget, Room
from mlxcluster.lm.cross_check import libraries_differ
from mlxcluster.lm.predictor import Predictor

T = TypeVar("T")


class Replica:
    """Constructing it is a collective."""

    def __init__(self, layout: RingLayout, group: Group) -> None:
        # Ranks that were started by hand with different flags could each come to their own.
        group.agree({"the split of the model": "; ".join(map(str, layout.holdings))})
        self.layout, self.footprint = layout, layout.footprint
        self.group, self.holding = group, layout.holdings[group.rank]
        self.ring = Ring(group, layout.ring_of(group.rank))
        # The first rank of each copy of the model. They divide the work among themselves.
        self.firsts = group.split(int(self.ring.is_first)) if layout.is_split else group
        if not layout.role:
            telemetry.update(layers=layout.layers_of(group.rank) if layout.is_split else None)

    def lead(self, work: Callable[[], T]) -> T:
        """Run `work` on each ring's first rank, and broadcast the first ring's JSON result."""
        if not self.layout.is_split:
            return work()
        value, first = self.ring.lead(work), self.layout.rings[0][0]
        return self.group.gather_json(value if self.group.rank == first else None)[first]

    def check(self, predictor: Predictor | None) -> None:
        """Raise on every rank unless all copies, and both libraries, compute the same model.

        A rank that is in no ring needs no predictor.
        """
        longest_tokens = self.footprint.demand.prompt_tokens + self.footprint.demand.row_tokens

        def difference() -> str | None:
            assert predictor
            try:
                predictor.check_fleet(self.firsts, longest_tokens)
            except InputError as error:
                return str(error)
            return None

        mine = libraries_differ(self.ring, predictor.stage, longest_tokens) if predictor else None
        for found in filter(None, self.group.gather_json(self.ring.lead(difference) or mine)):
            raise InputError(found)

    def budget(self, predictor: Predictor, uncounted_bytes: float = 0) -> Budget:
        """`uncounted_bytes` are what this process is known to hold beyond the estimate."""
        layout, rank, footprint = self.layout, self.group.rank, self.footprint
        free = layout.nodes[rank].memory_bytes - layout.held_bytes[rank] - uncounted_bytes
        free -= predictor.copy_weights(0 if footprint.demand.only_scores else free / 2)
        stages = self.ring.gather((predictor.stage.caching.name, not predictor.xp.as_cpu, free))
        rooms = [
            Room(footprint.of(layout.holdings[rank], Caching[caching], on_gpu=on_gpu), free)
            for rank, (caching, on_gpu, free) in zip(self.ring.ranks, stages, strict=True)
        ]
        who = self.group.name(rank) + "'s pipeline" * (self.ring.size > 1)
        return Budget(footprint.demand, rooms, schedule_of(layout.settings, self.ring.size), who)
