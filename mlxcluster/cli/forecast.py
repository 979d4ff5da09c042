"""The table of `mlxcluster train --dry-run`: what each rank will hold and send, and if it fits."""

import math

from mlxcluster import units
from mlxcluster.algorithms.nodes import Measurement, Node, measure, nodes_from
from mlxcluster.arrays import DTYPES, Backend, capacity, load_backend
from mlxcluster.cluster.launch.hostfile import read_hostfile
from mlxcluster.paths import expanded
from mlxcluster.training.application import Plan
from mlxcluster.training.settings import TrainSettings
from mlxcluster.tui.progress import Progress


def show_forecast(plan: Plan, display: Progress) -> None:
    backends, others = _ranks(settings := plan.settings)
    is_half = bool(backends) and all(xp.fast_bfloat16() for xp in backends)
    dtype = DTYPES.get(settings.dtype, "bfloat16" if is_half else "float32")
    if not (plan.demand or plan.model or backends):  # A user's own model has to be built.
        return
    layout = plan.layout(
        dtype,
        lambda timed: _nodes(settings, backends, others, timed=timed),
        lambda: plan.build(backends[0], dtype),
    )
    if not (others or plan.resume):
        layout.require_named_nodes()
    rows = [
        [
            node.name,
            need.holds,
            *map(_size, (need.memory_bytes, node.memory_bytes, need.sent_bytes)),
        ]
        for node, need in zip(layout.nodes, layout.needs, strict=True)
    ]
    display.table(["Rank", "Holds", "Needs", "Has", "Sends a step"], rows)
    notes = {name: text for name, text in layout.summary().items() if name != "Layers"}
    if not (plan.demand or (plan.model and any(s.cost.activations for s in plan.model.segments))):
        notes["Needs"] = "Activations are not counted: they are not known for this model."
    if over := ", ".join(layout.nodes[rank].name for rank in layout.over_limit):
        notes["Limit"] = f"Over its --max-memory, and so would leave: {over}."
    if others:
        notes["Has"] = (
            "Other machines are measured when the run starts. Until then they count as like this "
            "one, with --max-memory or else without limit."
        )
    if warnings := layout.warnings():
        notes["Memory"] = "\n".join(warnings)
    display.summary(notes)


def _size(count: float) -> str:
    return units.size(count) if count < math.inf else "?"


def _ranks(settings: TrainSettings) -> tuple[list[Backend], list[str]]:
    """The backends of the ranks on this machine, and names for the others."""
    if settings.hostfile:
        return [], [host.ssh for host in read_hostfile(expanded(settings.hostfile))]
    placements = map(settings.placement, settings.entries())
    backends = [load_backend(x.backend, x.device) for x in placements]
    return backends, ["joins"] * ((settings.nodes or 1) - 1)


def _nodes(
    settings: TrainSettings, backends: list[Backend], others: list[str], *, timed: bool
) -> list[Node]:
    flops = {xp.device: capacity.sustained_flops(xp) if timed else 1.0 for xp in set(backends)}
    here = [
        measure(xp, settings.allowed_bytes())._replace(flops=flops[xp.device]) for xp in backends
    ]
    like = here[0] if here else Measurement("", "", math.inf)
    limit = settings.allowed_bytes(is_here=False)
    there = [
        Measurement(str(i), like.device, math.inf, limit, like.flops) for i in range(len(others))
    ]
    names = [*(f"{xp.name}:{xp.device}" for xp in backends), *others]
    nodes = nodes_from([f"rank {rank} ({name})" for rank, name in enumerate(names)], here + there)
    hosts = [x.host for x in here] + [name.rpartition("@")[2] for name in others]
    return [node._replace(host=host) for node, host in zip(nodes, hosts, strict=True)]
