"""The layout of a model of segments: what `--parallel` says, or else the fastest way that fits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mlxcluster.algorithms.forecast import forecast
from mlxcluster.algorithms.layout import FITS_EVERYWHERE, Layout, no_room, too_large_for
from mlxcluster.algorithms.nodes import Node, NodeProbe
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.models.segments import SegmentedModel

# The ways to hold less than dp does, and their passes over the model for each example. A backward
# pass costs two, recomputation one, and a pipeline idles for a fifth of its time.
_STRATEGIES: list[tuple[dict[str, Any], float]] = [
    ({"parallel": "fsdp", "fsdp_stage": 1}, 3),
    ({"parallel": "fsdp", "fsdp_stage": 2}, 4),
    ({"parallel": "fsdp", "fsdp_stage": 3}, 4),
    ({"parallel": "pipeline"}, 5),
]


def lay_out_segments(
    model: SegmentedModel, settings: ParallelSettings, examples: int, dtype: str, probe: NodeProbe
) -> Layout:
    nodes = probe(settings.parallel in ("mp", "pipeline"))

    def by(**changes: Any) -> Layout:
        changed = replace(settings, **changes)
        needs = [
            need._replace(memory_bytes=need.memory_bytes + node.process_bytes)
            for need, node in zip(
                forecast(model, changed, examples, dtype, nodes), nodes, strict=True
            )
        ]
        return Layout(changed, nodes, needs, [need.memory_bytes for need in needs])

    def splits(**changes: Any) -> list[tuple[Layout, float]]:
        ways = _STRATEGIES[: 3 if len(nodes) > len(model.segments) else None]
        ways = ways[:1] if settings.staleness_bound else ways
        return [(by(**way, **changes), passes) for way, passes in ways]

    def fits(**changes: Any) -> bool:
        if settings.parallel != "auto":
            return not by(**changes).short
        return not all(x.short for x, _ in [(by(parallel="dp", **changes), 3), *splits(**changes)])

    counts = (2**i for i in range(1, examples.bit_length() + 1))
    remedies = {f"--grad-accum {n}": partial(fits, grad_accum=n) for n in counts}
    if settings.parallel != "auto":
        if len((layout := by()).over_limit) == len(nodes):
            raise no_room(nodes, layout.least_bytes, _first_that_fits(remedies))
        return layout
    if not (whole := by(parallel="dp")).short:
        return replace(whole, reason=FITS_EVERYWHERE)
    nodes = probe(True)
    if not (fitting := [(x, passes) for x, passes in splits() if not x.short]):
        closest = min((x for x, _ in splits()), key=lambda x: max(x.least_bytes))
        raise no_room(nodes, closest.least_bytes, _first_that_fits(remedies))
    flops = examples * sum(segment.cost.flops for segment in model.segments)
    best, _ = min(fitting, key=lambda way: _seconds(way[0], flops * way[1], nodes))
    rank = whole.short[0]
    return replace(best, reason=too_large_for(nodes[rank], whole.least_bytes[rank]))


def _seconds(layout: Layout, flops: float, nodes: Sequence[Node]) -> float:
    links = (node.link_to(rank) for node in nodes for rank in range(len(nodes)))
    sent = max(need.sent_bytes for need in layout.needs)
    return flops / sum(node.flops for node in nodes) + sent / min(links, default=math.inf)


def _first_that_fits(remedies: dict[str, Any]) -> dict[str, Any]:
    return next(({name: fits} for name, fits in remedies.items() if fits()), {})
