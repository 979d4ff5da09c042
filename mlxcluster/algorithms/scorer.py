"""The layout of a job with a second, frozen model: a judge or a teacher.

Beside the model, the scorer has the same rings, and is split in the same proportions. Apart, each
has nodes to itself and is laid out on those as if alone. Only tokens and their log-probabilities
then pass between the two.

Where both fit on every rank, they go there. Otherwise the layout that keeps the model in one piece
wins, since a split one crosses the network for each token that it samples, and next the fastest.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mlxcluster.algorithms.forecast import Need
from mlxcluster.algorithms.layout import NoRoom, RingLayout
from mlxcluster.algorithms.nodes import Node, NodeProbe
from mlxcluster.algorithms.rings import Planner
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.lm.budget import Budget, Room, Schedule
from mlxcluster.lm.footprint import ANYWHERE, BESIDE, Demand
from mlxcluster.lm.holding import NOTHING

_MODEL_PASSES = 3  # To sample, and forward and backward to learn. A scorer makes one.


def may_be_apart(settings: ParallelSettings) -> bool:
    """Other algorithms need the model on every rank."""
    return settings.parallel in ("auto", "dp", "mp", "pipeline") and not settings.is_asynchronous


def lay_out_with_scorer(
    demand: Demand, settings: ParallelSettings, dtype: str, probe: NodeProbe
) -> RingLayout:
    assert demand.scorer
    planner, place = _Planner(demand, settings, dtype, functools.cache(probe)), demand.scorer.place
    if place in (BESIDE, ANYWHERE):
        return planner.best(may_part=place == ANYWHERE)
    try:
        return planner.on(place.split(","))
    except NoRoom as unmet:
        try:
            return replace(planner.best(may_part=True), unmet=str(unmet))
        except NoRoom:
            raise unmet from None


class _Planner:
    def __init__(
        self, demand: Demand, settings: ParallelSettings, dtype: str, probe: NodeProbe
    ) -> None:
        assert demand.scorer
        self._role, self._probe, self._settings = demand.scorer.role, probe, settings
        self._dtype, self._demand = dtype, demand
        self._may_part = may_be_apart(settings) and not demand.source.needs_a_quantizer

    def best(self, *, may_part: bool) -> RingLayout:
        planner = Planner(self._demand, self._settings, self._dtype)
        beside = planner.plan(self._probe)
        fitting = [self._beside(beside)] if beside and not beside.short else []
        is_as_asked = beside and (not beside.is_split or self._settings.splits_model)
        if may_part and self._may_part and not (fitting and is_as_asked):
            fitting += filter(None, map(self._apart, self._sets_of_ranks()))
        if fitting:
            return min(fitting, key=_cost)
        if not beside:
            raise planner.no_room(self._probe(planner.may_split))
        return self._beside(beside)  # Under a --parallel that the user chose, it tries.

    def on(self, names: Sequence[str]) -> RingLayout:
        nodes, ranks = self._probe(False), set[int]()
        for name in names:
            if not (named := [r for r, node in enumerate(nodes) if _is_called(r, node, name)]):
                known = ", ".join(node.name for node in nodes)
                raise NoRoom(f"--{self._role}-on names {name}, which is none of {known}.")
            ranks.update(named)
        if len(ranks) == len(nodes):
            return self.best(may_part=False)
        if not self._may_part:
            raise NoRoom(
                f"{self._demand.source.name} is in a format that every rank must load. Drop "
                f"--{self._role}-on, or pass its unquantized model with --quantize 4."
            )
        if layout := self._apart(sorted(ranks)):
            return replace(layout, reason=f"the {self._role} has the nodes of --{self._role}-on")
        model, scorer = self._probes(sorted(ranks))
        if _plan(self._scorer, scorer):
            raise NoRoom(f"Without the {self._role}'s nodes: {self._model.no_room(model(True))}")
        raise NoRoom(f"On the nodes of --{self._role}-on: {self._scorer.no_room(scorer(True))}")

    def _beside(self, layout: RingLayout) -> RingLayout:
        assert layout.footprint.scorer
        sizes, footprint = layout.footprint.sizes, layout.footprint.scorer
        holdings = [holding.in_proportion(sizes, footprint.sizes) for holding in layout.holdings]
        scorer = replace(layout, holdings=holdings, footprint=footprint, role=self._role)
        layout, needs = replace(layout, scorer=scorer), list(layout.needs)
        for ring in layout.rings:
            free = {r: layout.nodes[r].memory_bytes - layout.held_bytes[r] for r in ring}
            rooms = [Room(footprint.of(holdings[r]), free[r]) for r in ring]
            budget = Budget(footprint.demand, rooms, Schedule())
            for place, rank in enumerate(ring):
                holds, peak, sent = needs[rank]
                peak = max(peak, layout.held_bytes[rank] + budget.peak_bytes(place))
                needs[rank] = Need(layout.held_by(rank, holds), peak, sent)
        return replace(layout, needs=needs)

    # Apart.

    @functools.cached_property
    def _model(self) -> Planner:
        settings, tuning = self._settings, self._demand.tuning
        if tuning and not tuning.lora_rank and not settings.splits_model:
            # With ranks that hold none of it, weights that train live in one ring alone.
            settings = replace(settings, parallel="pipeline")
        return Planner(replace(self._demand, scorer=None), settings, self._dtype)

    @functools.cached_property
    def _scorer(self) -> Planner:
        return Planner(self._demand.of_scorer(), ParallelSettings(), self._dtype)

    def _sets_of_ranks(self) -> Iterator[list[int]]:
        """Candidates for the scorer's ranks: the k with the most memory, and their complement."""
        nodes = self._probe(True)
        order = sorted(range(len(nodes)), key=lambda rank: (nodes[rank].room_bytes, rank))
        for cut in range(1, len(nodes)):
            yield from (sorted(order[cut:]), sorted(order[:cut]))

    def _others(self, ranks: Sequence[int]) -> list[int]:
        return [rank for rank in range(len(self._probe(False))) if rank not in ranks]

    def _probes(self, ranks: Sequence[int]) -> tuple[NodeProbe, NodeProbe]:
        """Of the model's nodes, and of the scorer's, which also keep the adapter."""

        def some(own: Sequence[int], more_bytes: float, timed: bool) -> list[Node]:
            nodes = self._probe(timed)
            return [
                nodes[rank]._replace(
                    links=[nodes[rank].link_to(other) for other in own],
                    process_bytes=nodes[rank].process_bytes + more_bytes,
                )
                for rank in own
            ]

        return (
            functools.partial(some, self._others(ranks), 0),
            functools.partial(some, ranks, self._model.spare_bytes()),
        )

    def _apart(self, ranks: Sequence[int]) -> RingLayout | None:
        """With the scorer on these ranks, and the model on the others."""
        of_model, of_scorer = self._probes(ranks)
        if not (scorer := _plan(self._scorer, of_scorer)):
            return None
        if not (model := _plan(self._model, of_model)):
            return None
        nodes, others = self._probe(True), self._others(ranks)

        def by_rank(models: Sequence[Any], scorers: Sequence[Any]) -> list[Any]:
            found = dict(zip([*others, *ranks], [*models, *scorers], strict=True))
            return [found[rank] for rank in range(len(nodes))]

        parallel: Any = "mp" if self._settings.parallel == "mp" else "pipeline"
        both = RingLayout(
            replace(self._settings, parallel=parallel),
            nodes,
            by_rank(model.needs, scorer.needs),
            by_rank(model.least_bytes, scorer.least_bytes),
            f"the {self._role} does not fit beside the model on every rank",
            rings=[[others[place] for place in ring] for ring in model.rings],
            holdings=by_rank(model.holdings, [NOTHING] * len(ranks)),
            held_bytes=by_rank(model.held_bytes, scorer.held_bytes),
            footprint=model.footprint,
        )
        own = replace(
            both,
            rings=[[ranks[place] for place in ring] for ring in scorer.rings],
            holdings=by_rank([NOTHING] * len(others), scorer.holdings),
            footprint=scorer.footprint,
            role=self._role,
        )
        both = replace(both, scorer=own)
        needs = [need._replace(holds=both.held_by(rank)) for rank, need in enumerate(both.needs)]
        return replace(both, needs=needs)


def _plan(planner: Planner, probe: NodeProbe) -> RingLayout | None:
    layout = planner.plan(probe)
    return layout if layout and not layout.short else None


def _is_called(rank: int, node: Node, name: str) -> bool:
    """By its rank, or by its host with or without the domain."""
    if name.isdecimal():
        return int(name) == rank
    return name.lower() in (node.host.lower(), node.host.lower().partition(".")[0])


def _cost(layout: RingLayout) -> tuple[bool, float]:
    assert layout.scorer
    seconds = _MODEL_PASSES * _token_seconds(layout) + _token_seconds(layout.scorer)
    return any(len(ring) > 1 for ring in layout.rings), seconds


def _token_seconds(layout: RingLayout) -> float:
    """The time per token of a forward pass, with each ring as fast as its slowest stage."""

    def seconds(rank: int) -> float:
        return 2 * layout.footprint.of(layout.holdings[rank]).multiplied / layout.nodes[rank].flops

    return 1 / sum(1 / max(map(seconds, ring)) for ring in layout.rings)
