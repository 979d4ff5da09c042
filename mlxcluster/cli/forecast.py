"""The table of `mlxcluster train --dry-run`: what each rank will hold and send, and if it fits."""

import itertools
import math
from dataclasses import replace
from typing import Any

from mlxcluster import units
from mlxcluster.algorithms.forecast import Need, forecast
from mlxcluster.algorithms.nodes import Node, measure, nodes_from
from mlxcluster.arrays import DTYPES, Backend, load_backend
from mlxcluster.cluster.launch.hostfile import read_hostfile
from mlxcluster.errors import InputError
from mlxcluster.models.segments import SegmentedModel
from mlxcluster.paths import expanded
from mlxcluster.training.application import Plan
from mlxcluster.training.memory_limit import least_bytes, over_the_limit
from mlxcluster.training.segmented import SegmentedWorkload
from mlxcluster.training.settings import TrainSettings
from mlxcluster.tui.progress import Progress


def show_forecast(plan: Plan, display: Progress) -> None:
    settings = plan.settings
    nodes, backends = _nodes(settings)
    is_half = len(backends) == len(nodes) and all(xp.fast_bfloat16() for xp in backends)
    dtype = DTYPES.get(settings.dtype, "bfloat16" if is_half else "float32")
    if not (model := plan.model or plan.outline or _built(plan, backends, dtype)):
        return
    if settings.splits_model and model is plan.outline:
        raise InputError(settings.cannot_split)
    over_limit = _check_limit(settings, model, dtype, nodes, backends)

    def needs(**changes: Any) -> list[Need]:
        changed = replace(settings, **changes)
        return forecast(model, changed, plan.examples_per_step, dtype, nodes)

    def short(needs: list[Need]) -> list[str]:
        pairs = zip(nodes, needs, strict=True)
        return [node.name for node, need in pairs if need.memory_bytes > node.memory_bytes]

    rows = [
        [
            node.name,
            need.holds,
            *map(_size, (need.memory_bytes, node.memory_bytes, need.sent_bytes)),
        ]
        for node, need in zip(nodes, needs(), strict=True)
    ]
    display.table(["Rank", "Holds", "Needs", "Has", "Sends a step"], rows)
    notes = {}
    if not any(segment.cost.activations for segment in model.segments):
        notes["Needs"] = "Activations are not counted: they are not known for this model."
    if over_limit:
        notes["Limit"] = f"Rank {', '.join(over_limit)} is over its --max-memory, and would leave."
    if len(nodes) > len(backends):
        notes["Has"] = "Other machines are measured when the run starts."
    if names := short(needs()):
        remedies = _remedies(plan, can_split=model is not plan.outline)
        fitting = (flags for flags, changes in remedies.items() if not short(needs(**changes)))
        advice = next((f"It would with {flags}." for flags in fitting), "Add nodes, or train less.")
        notes["Memory"] = f"It will not fit on rank {', '.join(names)}. {advice}"
    display.summary(notes)


def _size(count: float) -> str:
    return units.size(count) if count < math.inf else "?"


def _nodes(settings: TrainSettings) -> tuple[list[Node], list[Backend]]:
    """All ranks as nodes, and the backends of those on this machine."""
    entries, others = settings.entries(), ["joins"] * ((settings.nodes or 1) - 1)
    if settings.hostfile:
        hosts = read_hostfile(expanded(settings.hostfile))
        entries, others = [], [host.ssh for host in hosts]
    slots = [settings.placement(entry) for entry in entries]
    backends = [load_backend(slot.backend, slot.device) for slot in slots]
    measured = {xp: measure(xp, timed=len(backends) > 1) for xp in set(backends)}
    names = [f"{xp.name}:{xp.device}" for xp in backends]
    nodes = nodes_from(names, [measured[xp] for xp in backends])
    fastest = max((node.flops for node in nodes), default=1.0)
    nodes += [Node(name, math.inf, fastest) for name in others]
    return [
        Node(f"{rank} ({name})", min(has, settings.allowed_bytes(is_here=rank < len(names))), flops)
        for rank, (name, has, flops) in enumerate(nodes)
    ], backends


def _check_limit(
    settings: TrainSettings,
    model: SegmentedModel,
    dtype: str,
    nodes: list[Node],
    backends: list[Backend],
) -> list[str]:
    """The ranks that would leave, being over --max-memory. If all are, the run is refused."""
    over = {}
    for node, xp in itertools.zip_longest(nodes, backends):
        held = least_bytes(model, dtype, xp)
        if held > settings.allowed_bytes(is_here=xp is not None):
            over[node.name] = held
    if len(over) == len(nodes):
        raise over_the_limit(f"rank {nodes[0].name}", over[nodes[0].name])
    return list(over)


def _built(plan: Plan, backends: list[Backend], dtype: str) -> SegmentedModel | None:
    """Build a user's own model, which is known only once its function has run on this machine."""
    if not backends:
        return None
    workload = plan.build(backends[0], dtype)
    return workload.model if isinstance(workload, SegmentedWorkload) else None


def _remedies(plan: Plan, *, can_split: bool) -> dict[str, dict[str, Any]]:
    """Flags that save memory, cheapest first."""
    counts = [2**i for i in range(1, plan.examples_per_step.bit_length() + 1)]
    remedies: dict[str, dict[str, Any]] = {f"--grad-accum {n}": {"grad_accum": n} for n in counts}
    for stage in (1, 2, 3) if can_split else (1, 2):
        flags = f"--parallel fsdp --fsdp-stage {stage}"
        fsdp = {"parallel": "fsdp", "fsdp_stage": stage, "staleness_bound": 0, "compress": "none"}
        remedies[flags] = fsdp
        remedies |= {f"{flags} --grad-accum {n}": fsdp | {"grad_accum": n} for n in counts}
    return remedies
