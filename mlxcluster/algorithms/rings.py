"""The layout of a language model: which ranks form each pipeline, and which layers each holds.

A ring is the ranks of one pipeline, which hold one copy of the model between them. Under
`--parallel auto`, every rank holds the whole model if it can. Otherwise the ranks are assigned to
one ring, two, and so on, each ring's layers are partitioned so that its slowest stage is fastest,
and the assignment with the shortest step wins. A rank that would only slow its ring is a spare.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mlxcluster.algorithms.forecast import Need, bytes_per_trainable, forecast, state_bytes
from mlxcluster.algorithms.layout import (
    FITS_EVERYWHERE,
    NoRoom,
    RingLayout,
    no_room,
    schedule_of,
    too_large_for,
)
from mlxcluster.algorithms.nodes import Node, NodeProbe
from mlxcluster.algorithms.partition import partition
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.cluster.rendezvous.topology import LOCAL_SPEED, order_ring
from mlxcluster.errors import InputError
from mlxcluster.lm.budget import Batching, Budget, Room, Schedule
from mlxcluster.lm.footprint import Demand, Footprint
from mlxcluster.lm.holding import NOTHING, Holding
from mlxcluster.models.segments import outline

_MOST_NODES_TO_ADD = 8
_SHORT_PROMPT_TOKENS = 256
_LEANEST = Batching(rows=1, recomputes=True, in_flight=1)


class _Copy(NamedTuple):
    holdings: dict[int, Holding]  # By rank, in the ring's order.
    token_seconds: float


def lay_out_model(
    demand: Demand, settings: ParallelSettings, dtype: str, probe: NodeProbe
) -> RingLayout:
    planner, probe = Planner(demand, settings, dtype), functools.cache(probe)
    if layout := planner.plan(probe):
        return layout
    raise planner.no_room(probe(planner.may_split))


class Planner:
    def __init__(self, demand: Demand, settings: ParallelSettings, dtype: str) -> None:
        self.footprint = Footprint(demand, dtype)
        self._demand, self._settings, self._dtype = demand, settings, dtype
        self._units = len(self.footprint.sizes.units)
        self._is_auto = settings.parallel == "auto" and not settings.staleness_bound
        self.may_split = self._is_auto or settings.parallel in ("mp", "pipeline")
        sources = [demand.source, *([demand.scorer.source] if demand.scorer else [])]
        indivisible = [source.name for source in sources if source.needs_a_quantizer]
        if self.may_split and indivisible:
            if not self._is_auto:
                raise InputError(
                    f"{indivisible[0]} is in a format that each rank must load whole. Pass "
                    "--parallel dp, or its unquantized model with --quantize 4."
                )
            self.may_split = False
        self._stage = functools.cache(self.footprint.of)
        self._working_bytes = functools.cache(self._least_working_bytes)

    def plan(self, probe: NodeProbe) -> RingLayout | None:
        whole = self._whole(nodes := probe(False))
        if not self.may_split:
            return whole if len(whole.over_limit) < len(nodes) else None
        if not whole.short and (self._is_auto or len(nodes) == 1):
            return replace(whole, reason=FITS_EVERYWHERE * self._is_auto)
        if not (copies := self._fastest(nodes := probe(True))):
            return None
        layout = self._split(nodes, copies)
        if not self._is_auto:
            return layout
        rank = whole.short[0]
        return replace(layout, reason=too_large_for(nodes[rank], whole.least_bytes[rank]))

    def held_bytes(self, holding: Holding) -> float:
        """Under dp or in a pipeline: weights, the optimizer's state, and its own gradients."""
        stage, state = self._stage(holding), state_bytes(self._settings) / 2
        own = bytes_per_trainable(self._settings, self._dtype) - 2 * state
        return stage.frozen + own * stage.trainable + state * self._updated(holding)

    def spare_bytes(self) -> float:
        """The memory that a rank with no layers still needs, for the adapter and its moments."""
        return self._least(NOTHING)

    def _updating_bytes(self, holding: Holding) -> float:
        """The optimizer step's peak: the new state, and the gradients gathered from other ranks."""
        gathered = 0 if self.footprint.trains_all else 8
        return (state_bytes(self._settings) / 2 + gathered) * self._updated(holding)

    def _updated(self, holding: Holding) -> int:
        return self._stage(holding if self.footprint.trains_all else self.footprint.whole).trainable

    def no_room(self, nodes: Sequence[Node]) -> NoRoom:
        if self.may_split:
            ranks = range(len(nodes))
            ring = _in_ring_order(nodes, ranks)
            cut = self._cut(ring, lambda r, h: self._least(h) - nodes[r].room_bytes, 0)
            least = [self._least(cut[r]) + nodes[r].process_bytes for r in ranks]
        else:
            least = list(self._whole(nodes).least_bytes)
        return no_room(nodes, least, self._remedies(nodes))

    # Every rank holds all of it.

    def _whole(self, nodes: Sequence[Node]) -> RingLayout:
        footprint, ranks = self.footprint, range(len(nodes))
        settings = self._settings
        if self.may_split or settings.parallel == "auto":
            settings = replace(settings, parallel="dp")
        trainable = outline([*footprint.trainable.values(), footprint.trainable_ends])
        states = forecast(trainable, settings, self._demand.prompts, self._dtype, nodes)
        stage, needs, least, held = self._stage(whole := footprint.whole), [], [], []
        for node, state in zip(nodes, states, strict=True):
            own, updating = stage.frozen + state.memory_bytes, 0.0
            if settings.parallel == "dp" and not settings.staleness_bound:
                own, updating = self.held_bytes(whole), self._updating_bytes(whole)
            held.append(own := node.process_bytes + own)
            least.append(own + max(self._working_bytes(whole, _LEANEST), updating))
            room = Room(footprint.of(whole, on_gpu=node.is_gpu), node.memory_bytes - own)
            budget = Budget(self._demand, [room], Schedule())
            peak = own + budget.peak_bytes(0, 1 / len(nodes))
            needs.append(state._replace(memory_bytes=max(peak, least[-1])))
        return RingLayout(
            settings,
            nodes,
            needs,
            least,
            rings=[[rank] for rank in ranks],
            holdings=[whole] * len(nodes),
            held_bytes=held,
            footprint=footprint,
        )

    # Ranks hold parts.

    def _fastest(self, nodes: Sequence[Node]) -> list[_Copy]:
        able = [r for r, node in enumerate(nodes) if node.room_bytes >= self._least(NOTHING)]
        # Trained weights live on one rank each, so there is only one copy of those.
        most = len(able) if self._is_auto and not self.footprint.trains_all else min(1, len(able))
        assignments = [
            [*filter(None, (self._copy(nodes, ranks) for ranks in _assign(nodes, able, count)))]
            for count in range(1, most + 1)
        ]
        return min(
            filter(None, assignments), key=lambda x: self._step_seconds(nodes, x), default=[]
        )

    def _copy(self, nodes: Sequence[Node], ranks: Sequence[int]) -> _Copy | None:
        """The partition over these ranks, if one fits.

        The first stage also holds the embedding and the head. So if the ring does not fit in its
        own order, it is rotated to start at the rank with the most memory.
        """
        if sum(nodes[r].room_bytes for r in ranks) < self._stage(self.footprint.whole).frozen:
            return None
        ring, count = _in_ring_order(nodes, ranks), len(ranks)
        unhindered = Batching(1, False, schedule_of(self._settings, count).in_flight)

        def token_seconds(rank: int, holding: Holding) -> float:
            node = nodes[rank]
            if holding.is_empty:
                return 0.0
            if self._least(holding) > node.room_bytes:
                return math.inf
            is_tight = self._least(holding, unhindered) > node.room_bytes
            link = max((node.link_to(other) for other in ranks if other != rank), default=math.inf)
            flops = (self._passes + is_tight) * 2 * self._stage(holding).multiplied
            return flops / node.flops + self._token_bytes / link

        # A pipeline that the user asked for gives every rank a layer, if all have room for one.
        fewest_units = [0] if self._is_auto else [1, 0]
        firsts = dict.fromkeys([0, max(range(count), key=lambda i: nodes[ring[i]].room_bytes)])
        for least, first in itertools.product(fewest_units, firsts):
            if cut := self._cut([*ring[first:], *ring[:first]], token_seconds, least):
                held = {rank: holding for rank, holding in cut.items() if not holding.is_empty}
                seconds = max(token_seconds(*pair) for pair in held.items())
                batches = schedule_of(self._settings, len(held)).micro_batches
                batches = min(batches, self._demand.prompts * self._demand.rows)
                return _Copy(held, seconds * (batches + len(held) - 1) / batches)
        return None

    def _cut(
        self, ring: Sequence[int], cost: Callable[[int, Holding], float], least: int
    ) -> dict[int, Holding]:
        def holding(place: int, units: range) -> Holding:
            return Holding.of_units(self.footprint.sizes, units, ends=place == 0)

        def cost_at(place: int, units: range) -> float:
            return cost(ring[place], holding(place, units))

        parts = partition(len(ring), self._units, cost_at, least=least) or ()
        return {ring[place]: holding(place, units) for place, units in enumerate(parts)}

    def _step_seconds(self, nodes: Sequence[Node], copies: Sequence[_Copy]) -> float:
        ranks = [rank for copy in copies for rank in copy.holdings]
        link = min(nodes[a].link_to(b) for a in ranks for b in ranks)
        computing = self._tokens / sum(1 / copy.token_seconds for copy in copies)
        return computing + self._exchanged_bytes(len(copies)) / link

    def _split(self, nodes: Sequence[Node], copies: Sequence[_Copy]) -> RingLayout:
        rings = [[*copy.holdings] for copy in copies]
        taken = {rank: holding for copy in copies for rank, holding in copy.holdings.items()}
        holdings = [taken.get(rank, NOTHING) for rank in range(len(nodes))]
        held = [n.process_bytes + self.held_bytes(x) for n, x in zip(nodes, holdings, strict=True)]
        least = [n.process_bytes + self._least(x) for n, x in zip(nodes, holdings, strict=True)]
        needs = [Need("nothing", x, 0.0) for x in least]
        for ring in rings:
            stages = {r: self.footprint.of(holdings[r], on_gpu=nodes[r].is_gpu) for r in ring}
            rooms = [Room(stages[r], nodes[r].memory_bytes - held[r]) for r in ring]
            budget = Budget(self._demand, rooms, schedule_of(self._settings, len(ring)))
            sent = self._exchanged_bytes(len(rings))
            sent += (len(ring) > 1) * self._token_bytes * self._tokens / len(rings)
            for place, rank in enumerate(ring):
                peak = budget.peak_bytes(place, 1 / len(rings))
                needs[rank] = Need(str(holdings[rank]), max(held[rank] + peak, least[rank]), sent)
        parallel: Any = "mp" if self._settings.parallel == "mp" else "pipeline"
        settings = replace(self._settings, parallel=parallel)
        return RingLayout(
            settings,
            nodes,
            needs,
            least,
            rings=rings,
            holdings=holdings,
            held_bytes=held,
            footprint=self.footprint,
        )

    def _least(self, holding: Holding, batching: Batching = _LEANEST) -> float:
        working = self._working_bytes(holding, batching)
        return self.held_bytes(holding) + max(working, self._updating_bytes(holding))

    def _least_working_bytes(self, holding: Holding, batching: Batching) -> float:
        demand, stage = self._demand, self._stage(holding)
        sizes = demand.prompt_tokens, max(batching.rows, demand.least_rows), demand.row_tokens
        learning = stage.learning(*sizes, batching.recomputes, batching.in_flight)
        scorer = stage if demand.only_scores else stage.scorer
        scoring = scorer.scoring(*sizes) if scorer else 0.0
        sampling = stage.sampling(1, *sizes) * demand.samples
        return max(sampling, learning * bool(demand.tuning), scoring)

    @property
    def _tokens(self) -> int:
        demand = self._demand
        return demand.prompts * (demand.prompt_tokens + demand.rows * demand.row_tokens)

    @property
    def _passes(self) -> int:
        """Over each token: to sample, and forward and backward to learn."""
        return max(1, self._demand.samples + 2 * bool(self._demand.tuning))

    @property
    def _token_bytes(self) -> int:
        """What a stage sends for a token, over all its passes."""
        return self._passes * self.footprint.sizes.width * self.footprint.item_bytes

    def _exchanged_bytes(self, copies: int) -> float:
        """The adapter's gradient, which is gathered from one copy, or reduced over several."""
        trainable = self._stage(self.footprint.whole).trainable
        return 0 if self.footprint.trains_all else 4 * trainable * min(copies, 2)

    # What would make it fit.

    def _remedies(self, nodes: Sequence[Node]) -> dict[str, Callable[[], bool]]:
        demand, source, tuning = self._demand, self._demand.source, self._demand.tuning

        def fits(more: int = 0, dtype: str = "", parallel: Any = None, **changes: Any) -> bool:
            settings = replace(self._settings, parallel=parallel or self._settings.parallel)
            changed = replace(demand, **changes), settings, dtype or self._dtype
            planner = self if more else Planner(*changed)
            everyone = [node._replace(links=()) for node in [*nodes, *[roomiest] * more]]
            return planner.plan(lambda _: everyone) is not None

        roomiest = max(nodes, key=lambda node: node.room_bytes)
        remedies: dict[str, dict[str, Any]] = {}
        if not (self.may_split or self._is_auto or self._settings.staleness_bound):
            remedies["--parallel auto"] = {"parallel": "auto"}
        if self.footprint.trains_all and tuning:
            remedies["--lora-rank 8"] = {"tuning": replace(tuning, lora_rank=8)}
        elif source.quantize == 8 or not source.is_quantized:
            bits = 8 if not source.quantize and fits(source=replace(source, quantize=8)) else 4
            remedies[f"{demand.quantize_flag} {bits}"] = {"source": replace(source, quantize=bits)}
        scorer = demand.scorer
        if scorer and scorer.quantize_flag and not scorer.source.is_stored_quantized:
            smaller = replace(scorer, source=replace(scorer.source, quantize=4))
            remedies[f"{scorer.quantize_flag} 4"] = {"scorer": smaller}
        if self._dtype == "float32":
            remedies["--dtype bf16"] = {"dtype": "bfloat16"}
        if demand.prompt_tokens > _SHORT_PROMPT_TOKENS:
            flag = f"--max-prompt-tokens {_SHORT_PROMPT_TOKENS}"
            remedies[flag] = {"prompt_tokens": _SHORT_PROMPT_TOKENS}
        counts = range(1, _MOST_NODES_TO_ADD + 1) if self.may_split else ()
        if more := next(filter(fits, counts), 0):
            remedies[f"{more} more node{'s' * (more > 1)} like {roomiest.name}"] = {"more": more}
        return {
            name: functools.partial(fits, **changes)
            for name, changes in remedies.items()
            if not name.startswith(demand.fixed)
        }


def _assign(nodes: Sequence[Node], ranks: Sequence[int], count: int) -> list[list[int]]:
    """`count` sets of about equal memory: each next largest rank joins the smallest set."""
    sets: list[list[int]] = [[] for _ in range(count)]
    for rank in sorted(ranks, key=lambda rank: -nodes[rank].room_bytes):
        min(sets, key=lambda some: (sum(nodes[r].room_bytes for r in some), len(some))).append(rank)
    return sorted(map(sorted, sets))


def _in_ring_order(nodes: Sequence[Node], ranks: Sequence[int]) -> list[int]:
    speeds = [[min(nodes[a].link_to(b), LOCAL_SPEED) for b in ranks] for a in ranks]
    return [ranks[place] for place in order_ring(speeds)[0]]
