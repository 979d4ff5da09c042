"""What a job is, and the settings from which commands and Python both make one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from mlxcluster import units
from mlxcluster.errors import InputError
from mlxcluster.jobs.environment import name_in, passed_on
from mlxcluster.passwords import masked
from mlxcluster.settings import Settings, setting

QUEUED, RUNNING = OPEN = ("queued", "running")
SUCCEEDED, FAILED, CANCELLED = ENDED = ("succeeded", "failed", "cancelled")
# A job runs in this folder of the files that it is sent with.
WORK = "work"
MAX_NODES = MAX_PROCESSES = 64
MAX_CALLS = 100_000


@dataclass(frozen=True, kw_only=True)
class Needs:
    """The resources that a job needs on each of `nodes` workers."""

    nodes: int = 1
    processes: int = 1
    cores: int = 1
    memory_bytes: int = 0
    accelerator: str = "any"
    frameworks: Sequence[str] = ()
    # Only the worker on the queue's own machine will do.
    here: bool = False

    @property
    def gpus(self) -> int:
        return 0 if self.accelerator in ("any", "cpu") else self.processes

    def __str__(self) -> str:
        parts = [
            units.count(self.cores, "core"),
            *([units.size(self.memory_bytes)] if self.memory_bytes else []),
            *([self.accelerator] if self.gpus else []),
            *self.frameworks,
        ]
        return ", ".join(parts) + f" on each of {self.nodes} nodes" * (self.nodes > 1)


@dataclass(frozen=True, kw_only=True)
class Spec:
    name: str
    needs: Needs = field(default_factory=Needs)
    # Empty for a Python function.
    command: Sequence[str] = ()
    folder: str = WORK
    variables: Mapping[str, str] = field(default_factory=dict)
    # For each process. None shares the machine's cores among the job's processes.
    threads: int | None = None
    timeout_s: float | None = None
    retries: int = 0

    @staticmethod
    def of(stored: Mapping[str, Any]) -> "Spec":
        return Spec(**{**stored, "needs": Needs(**stored["needs"])})


@dataclass(frozen=True, kw_only=True)
class QueueSettings(Settings):
    """The queue."""

    target: Literal["auto", "local", "cluster"] = setting(
        "auto",
        "local is this machine alone. cluster insists on a queue, and looks for one nearby. auto "
        "takes the queue that this machine keeps, works for or is pointed at, or else is local.",
    )


@dataclass(frozen=True, kw_only=True)
class CallSettings(QueueSettings):
    """What the job needs."""

    name: str | None = setting(None, "What lists call it.", metavar="NAME")
    cores: int | None = setting(
        None, "Cores to reserve on each node. By default one for each process.", at_least=1
    )
    memory: str | None = setting(
        None, "Memory to reserve on each node, such as 8GB.", metavar="SIZE"
    )
    accelerator: Literal["any", "cpu", "gpu", "metal", "mps", "cuda"] = setting(
        "any", "A GPU to reserve. metal is Apple's under MLX, and mps under torch. cpu hides CUDA."
    )
    timeout: str | None = setting(
        None, "End an attempt that runs for longer than this, such as 90s or 2h.", metavar="TIME"
    )
    retries: int = setting(
        0, "Run it again this often if it fails or its worker is lost.", at_least=0, at_most=100
    )
    env: tuple[str, ...] = setting(
        (),
        "A variable for the job, by default with the value that it has here. Repeat it for "
        "several.",
        metavar="NAME[=VALUE]",
    )

    def __post_init__(self) -> None:
        for entry in self.env:
            name_in(entry)

    def spec(self, name: str, frameworks: Sequence[str] = (), **details: Any) -> Spec:
        nodes, processes = details.pop("nodes", 1), details.pop("processes", 1)
        variables = passed_on(self.env) | details.pop("variables", {})
        timeout_s = (
            None if self.timeout is None else units.parse_duration(self.timeout, "--timeout")
        )
        if timeout_s == 0:
            raise InputError("--timeout must be above 0. Leave it out for none.")
        needs = Needs(
            nodes=nodes,
            processes=processes,
            cores=self.cores or processes,
            memory_bytes=0 if self.memory is None else units.parse_size(self.memory, "--memory"),
            accelerator=self.accelerator,
            frameworks=tuple(frameworks),
            here=self.target == "local",
        )
        shares = self.cores or not details.get("command")
        return Spec(
            name=masked(self.name or name)[:200],
            needs=needs,
            variables=variables,
            threads=max(1, needs.cores // processes) if shares else None,
            timeout_s=timeout_s,
            retries=self.retries,
            **details,
        )


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(Settings):
    """What this machine offers a queue."""

    cores: int | None = setting(None, "Cores for jobs. By default all.", at_least=0, at_most=4096)
    memory: str | None = setting(
        None, "Memory for jobs, such as 8GB. By default all.", metavar="SIZE"
    )
