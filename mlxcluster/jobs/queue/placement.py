"""Choosing workers for a job, and saying why. Nothing here has state or does I/O."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from mlxcluster import units
from mlxcluster.jobs.resources import Resources
from mlxcluster.jobs.spec import Needs


@dataclass
class Capacity:
    """What is free on one worker. It may fall below 0, where a waiting job has a claim."""

    worker: str
    name: str
    resources: Resources
    is_own: bool = False
    is_online: bool = True
    cores: int = field(init=False)
    memory_bytes: int = field(init=False)
    gpus: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self.cores, self.memory_bytes = self.resources.cores, self.resources.memory_bytes
        self.gpus = list(range(self.resources.gpus))

    def take(self, needs: Needs, gpus: Sequence[int] | None = None) -> list[int]:
        """Reserve the job's resources. Returns the GPUs taken: these, or the first free ones."""
        taken = self.gpus[: self._gpus_for(needs)] if gpus is None else list(gpus)
        self.cores -= needs.cores
        self.memory_bytes -= needs.memory_bytes
        self.gpus = [gpu for gpu in self.gpus if gpu not in taken]
        return taken

    def never(self, needs: Needs) -> str | None:
        """Why the job would not fit even if this worker were idle."""
        has, kind = self.resources, needs.accelerator
        reasons = [
            needs.here and not self.is_own and "is not the machine that was asked for",
            has.cores < needs.cores and f"has {units.count(has.cores, 'core')}",
            has.memory_bytes < needs.memory_bytes and f"has {units.size(has.memory_bytes)}",
            not has.has(kind) and f"has no {kind}",
            has.has(kind) and has.gpus < self._gpus_for(needs) and f"has {has.accelerators()}",
            *(f"cannot import {name}" for name in needs.frameworks if name not in has.frameworks),
        ]
        return ", ".join(reason for reason in reasons if reason) or None

    def not_now(self, needs: Needs) -> str | None:
        if not self.is_online:
            return "is not connected"
        if self.cores < needs.cores or (needs.memory_bytes > max(0, self.memory_bytes)):
            return f"has {self.free()}"
        return "has its GPUs in use" if len(self.gpus) < self._gpus_for(needs) else None

    def free(self) -> str:
        cores, memory = max(0, self.cores), units.size(max(0, self.memory_bytes))
        return f"{cores} of {units.count(self.resources.cores, 'core')} and {memory} free"

    def _gpus_for(self, needs: Needs) -> int:
        """Processes take a CUDA device each, and share a Mac's one GPU."""
        return needs.gpus if self.resources.cuda else min(1, needs.gpus)


def candidates(needs: Needs, capacities: Sequence[Capacity]) -> list[Capacity]:
    """Workers that could ever run it: those that can now come first, the emptiest of them first."""
    able = (capacity for capacity in capacities if not capacity.never(needs))
    return sorted(able, key=lambda x: (bool(x.not_now(needs)), -x.cores, -x.memory_bytes, x.name))


def choose(needs: Needs, capacities: Sequence[Capacity]) -> list[Capacity]:
    """Gang scheduling: all of the job's nodes, or none."""
    best = candidates(needs, capacities)[: needs.nodes]
    return best if len(best) == needs.nodes and not best[-1].not_now(needs) else []


def claim(needs: Needs, capacities: Sequence[Capacity]) -> None:
    """Reserve capacity for a job that must wait, so that later jobs cannot starve it."""
    if len(best := candidates(needs, capacities)[: needs.nodes]) == needs.nodes:
        for capacity in best:
            capacity.take(needs)


def explain(
    needs: Needs, capacities: Sequence[Capacity], chosen: Sequence[Capacity] = ()
) -> dict[str, str]:
    """A verdict on each worker, before `chosen` have been charged."""

    def verdict(capacity: Capacity) -> str:
        if capacity in chosen:
            return f"chosen, with {capacity.free()}"
        if why := capacity.never(needs) or capacity.not_now(needs):
            return why
        return f"{'passed over' if chosen else 'could run it'}, with {capacity.free()}"

    return {capacity.name: verdict(capacity) for capacity in (*chosen, *capacities)}


def refusal(needs: Needs, capacities: Sequence[Capacity]) -> str | None:
    """Why the job can never run on these workers, or None."""
    if (able := len(candidates(needs, capacities))) >= needs.nodes:
        return None
    who = f"Only {units.count(able, 'worker')}" if able else "No worker"
    reasons = "".join(f"\n  {x.name}: {x.never(needs) or 'could run it'}" for x in capacities)
    return f"{who} can run this job, which needs {needs}.{reasons}"
