"""`Layout`: how a job is spread over the ranks of one group, and why.

It is a function of the job and the nodes alone. So all ranks come to the same one, and so does a
dry run. `auto.py` makes it for a model of segments, and `rings.py` makes a language
model's `RingLayout`.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mlxcluster import units
from mlxcluster.algorithms.forecast import Need
from mlxcluster.algorithms.nodes import MAX_MEMORY, Node
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.errors import InputError, OutOfMemory
from mlxcluster.lm.budget import Schedule
from mlxcluster.lm.footprint import Footprint
from mlxcluster.lm.holding import Holding

FITS_EVERYWHERE = "the whole model fits on every rank"


class NoRoom(InputError):
    """The ranks do not have the memory for the job."""


@dataclass(frozen=True)
class Layout:
    settings: ParallelSettings  # With auto settled.
    nodes: Sequence[Node]
    needs: Sequence[Need]  # At the peak, with the process itself.
    least_bytes: Sequence[float]  # The same with the smallest batches.
    reason: str = ""  # For auto's choice.
    unmet: str = ""  # Why a scorer is not on the nodes that the user named.

    @property
    def is_split(self) -> bool:
        """Whether it is a `RingLayout` in which some rank holds less than the whole model."""
        return False

    @property
    def over_limit(self) -> list[int]:
        """The ranks that would pass their --max-memory, and so must leave."""
        pairs = enumerate(zip(self.nodes, self.least_bytes, strict=True))
        return [rank for rank, (node, least) in pairs if least > node.allowed_bytes]

    @property
    def short(self) -> list[int]:
        pairs = enumerate(zip(self.nodes, self.least_bytes, strict=True))
        return [rank for rank, (node, least) in pairs if least > node.memory_bytes]

    def warnings(self) -> list[str]:
        """For a --parallel that may not fit, and for a scorer that has moved."""
        tight = [
            f"{node.name} has {units.size(node.memory_bytes)} of memory, and needs about "
            f"{units.size(least)}. Try --parallel auto, or more nodes."
            for node, least in zip(self.nodes, self.least_bytes, strict=True)
            if node.memory_bytes < least <= node.allowed_bytes
        ]
        return tight + [f"{self.unmet} It is placed by memory instead."] * bool(self.unmet)

    def summary(self) -> dict[str, str]:
        """The lines for the run's summary. A single rank needs none."""
        lines = {"Parallel": self.describe()} if len(self.nodes) > 1 else {}
        return lines | ({"Layers": "\n".join(self.stages())} if self.is_split else {})

    def stages(self) -> list[str]:
        """What each rank holds of a language model."""
        return []

    def describe(self) -> str:
        return f"{self._strategy}, since {self.reason}" if self.reason else self._strategy

    def require_named_nodes(self) -> None:
        """Raise if a node that was named is missing. Only a new run checks this."""
        if self.unmet:
            raise InputError(self.unmet)

    def require_room(self, rank: int) -> None:
        if rank in self.over_limit:
            node = self.nodes[rank]
            raise OutOfMemory(
                f"--max-memory is less than the {units.size(self.least_bytes[rank])} that "
                f"{node.name} needs. Raise it, or {MAX_MEMORY} if that is set there. "
                "The other nodes go on."
            )

    @property
    def _strategy(self) -> str:
        return self.settings.strategy


@dataclass(frozen=True, kw_only=True)
class RingLayout(Layout):
    """A language model's layout. A ring is the ranks of one copy, in the order of their layers."""

    rings: Sequence[Sequence[int]]
    holdings: Sequence[Holding]
    held_bytes: Sequence[float]  # Before any batch.
    footprint: Footprint
    # Of a judge or a teacher, over the same nodes. Its memory is counted in this layout's too.
    scorer: "RingLayout | None" = None
    role: str = ""  # Of a scorer's own layout.

    @property
    def is_split(self) -> bool:
        return len(self.rings) < len(self.nodes)

    def ring_of(self, rank: int) -> Sequence[int]:
        return next((ring for ring in self.rings if rank in ring), ())

    def copy_of(self, rank: int) -> int | None:
        """The index of the ring that this rank is the first stage of, or None."""
        return next((i for i, ring in enumerate(self.rings) if ring[0] == rank), None)

    def stages(self) -> list[str]:
        scorers = self.scorer.rings if self.scorer else ()
        ranks = dict.fromkeys(itertools.chain(*self.rings, *scorers, range(len(self.nodes))))
        return [f"{self.nodes[rank].name}: {self.held_by(rank)}" for rank in ranks]

    def held_by(self, rank: int, own: str = "") -> str:
        """What the rank holds of the model and the scorer, as text. `own` overrides the former."""
        own, scorer = own or str(self.holdings[rank]), self.scorer
        if not scorer or scorer.holdings[rank].is_empty:
            return own
        part = f"the {scorer.role}'s {scorer.holdings[rank]}"
        if scorer.ring_of(rank) == [rank]:
            part = f"the {scorer.role}"
        return f"{own}, and {part}" if self.ring_of(rank) else part

    def layers_of(self, rank: int) -> str:
        """For the dashboard."""
        if self.scorer and self.scorer.ring_of(rank) and not self.ring_of(rank):
            return f"{self.scorer.role} {self.scorer.holdings[rank].layers}".strip()
        return self.holdings[rank].layers or "none"

    @property
    def _strategy(self) -> str:
        how, lengths = self.settings.strategy, [len(ring) for ring in self.rings]
        if not self.is_split:
            return how
        if max(lengths) == 1:
            return f"dp on {len(lengths)} of the ranks"
        if len(lengths) > 1:
            how = f"{len(lengths)} pipelines side by side,"
        return f"{how} of {' and '.join(map(str, lengths))} stages"


def schedule_of(settings: ParallelSettings, stages: int) -> Schedule:
    """The head counts as one more stage in flight, though it is on the first rank."""
    if stages > 1 and settings.parallel != "mp":
        return Schedule(settings.pipeline_micro_batches(stages), stages + 1)
    return Schedule()


def too_large_for(node: Node, need_bytes: float) -> str:
    return (
        f"the whole model needs {units.size(need_bytes)}, and {node.name} has "
        f"{units.size(node.memory_bytes)}"
    )


def no_room(
    nodes: Sequence[Node],
    least_bytes: Sequence[float],
    remedies: Mapping[str, Callable[[], bool]],
) -> NoRoom:
    """`least_bytes` are the needs of the layout that comes closest. A remedy says if it fits."""
    pairs = [(n, need) for n, need in zip(nodes, least_bytes, strict=True) if need > n.memory_bytes]
    missing = sum(need - node.memory_bytes for node, need in pairs)
    node, need = max(pairs, key=lambda pair: pair[1] - pair[0].memory_bytes)
    is_limited = node.memory_bytes == node.allowed_bytes
    text = (
        f"The job does not fit, by {units.size(missing)}: {node.name} would need "
        f"{units.size(need)}, and has {units.size(node.memory_bytes)}"
        f"{f' under --max-memory or {MAX_MEMORY}' * is_limited}."
    )
    ways = [name for name, fits in remedies.items() if fits()]
    if is_limited:
        ways.append(f"--max-memory {math.ceil(max(least_bytes) / 2**20)}MB")
    advice = f"It would with {', or with '.join(ways)}." if ways else "Pick a smaller model."
    if node.allowed_bytes == math.inf:
        advice += " This is an estimate: --parallel dp tries all the same."
    return NoRoom(f"{text} {advice}")
