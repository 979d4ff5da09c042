"""The flags that place ranks and join them, which every command that takes ranks shares."""

import json
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mlxcluster import passwords
from mlxcluster.arrays import choose_backend
from mlxcluster.errors import InputError
from mlxcluster.settings import Settings, options, setting

MAX_LOCAL_RANKS = MAX_NODES = 64


@dataclass(frozen=True)
class Placement:
    """The backend and device of one rank."""

    backend: str
    device: str


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """Ranks."""

    backend: Literal["auto", "mlx", "torch"] = setting(
        "auto",
        "The framework of a rank that names none. auto reads MLXCLUSTER_BACKEND, then prefers "
        "MLX on a Mac and torch elsewhere.",
        replaces=("local", "hostfile", "nodes", "device"),
    )
    device: str = setting(
        "auto", "The device of a rank that names none: cpu, gpu, mps or cuda:N.", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class LinkSettings(Settings):
    """Links. Each of these is also a variable, such as MLXCLUSTER_STALL_TIMEOUT."""

    transport: Literal["auto", "socket", "mlx", "torch"] = setting(
        "auto",
        "What carries tensors: our sockets, mx.distributed or torch.distributed. auto takes a "
        "communicator only where it stays on one machine or on Thunderbolt cables.",
    )
    encrypt: bool | None = setting(
        None, "By default, links between hosts are encrypted. --no-encrypt suits a direct cable."
    )
    timeout: float = setting(
        60.0, "A rank that is silent for this long is lost.", metavar="SECONDS", above=0
    )
    stall_timeout: float = setting(
        3600.0, "The longest wait for a rank that is alive but busy.", metavar="SECONDS", above=0
    )
    startup_timeout: float = setting(
        180.0, "The longest wait for all ranks to start.", metavar="SECONDS", above=0
    )

    def variables(self) -> dict[str, str]:
        values = {name: getattr(self, name) for name in options(LinkSettings)}
        variables = {_variable(name): str(x) for name, x in values.items() if x is not None}
        if urls := self.urls_with_passwords():
            variables[passwords.VARIABLE] = json.dumps(urls)
        return variables

    def without_passwords(self, text: str) -> str:
        """Mask URLs' passwords in text for another machine, which gets them from `variables`."""
        for masked, url in self.urls_with_passwords().items():
            text = text.replace(url, masked)
        return text


def links_from_environment() -> dict[str, Any]:
    """The link settings that environment variables give."""
    return {
        name: option.parse(text, _variable(name))
        for name, option in options(LinkSettings).items()
        if (text := os.environ.get(_variable(name), "").strip())
    }


def links_on_resume(saved: Mapping[str, Any], variables: Mapping[str, Any]) -> dict[str, Any]:
    """The link settings of a resume: the safer of the checkpoint's and the environment's.

    It may run on another network than before, so a checkpoint alone never weakens the default.
    """
    transports = [layer.get("transport", "auto") for layer in (saved, variables)]
    if "socket" in transports:
        transport = "socket"
    else:
        transport = transports[0] if transports[0] == transports[1] else "auto"
    insists = saved.get("encrypt") or variables.get("encrypt")
    return {"transport": transport, "encrypt": True if insists else None}


def _variable(name: str) -> str:
    return f"MLXCLUSTER_{name.upper()}"


@dataclass(frozen=True, kw_only=True)
class PlacementSettings(DeviceSettings, LinkSettings):
    """Ranks."""

    local: str | None = setting(
        None,
        "Start one process per entry on this machine: mlx,torch or torch:cuda:0,torch:cuda:1, "
        "or a count. Without it there is one rank, in this process.",
        metavar="RANKS",
        replaces=("hostfile", "nodes"),
    )
    hostfile: str | None = setting(
        None,
        "Start the ranks over SSH, on the hosts in an OpenMPI hostfile or MLX's JSON.",
        metavar="FILE",
        replaces=("local", "nodes"),
    )
    python: str | None = setting(
        None,
        "The Python on those hosts. By default this one's path if it is there, or else python3.",
        metavar="PATH",
    )

    nodes: int | None = setting(
        None,
        "Wait for this many nodes of the local network, this one included. The others run "
        "`mlxcluster join`.",
        at_least=1,
        at_most=MAX_NODES,
        aliases=("-n",),
        replaces=("local", "hostfile"),
    )
    name: str | None = setting(
        None, "The name for join, dashboard and stop. By default this machine's.", metavar="NAME"
    )
    code: str | None = setting(
        None, "The pairing code. By default MLXCLUSTER_CODE, or else a new one.", metavar="CODE"
    )
    join_timeout: float = setting(1800.0, "The longest wait for them.", metavar="SECONDS", above=0)

    min_nodes: int = setting(
        1,
        "Go on after a loss only with this many ranks. Their whole number means stop.",
        at_least=1,
    )
    rejoin_timeout: float = setting(
        1800.0,
        "How long ranks that are too few to go on try to rejoin the others.",
        metavar="SECONDS",
        above=0,
    )
    lead: bool = setting(False, "If the nodes split into equal halves, this node breaks the tie.")

    @property
    def cluster_name(self) -> str:
        return self.name or socket.gethostname().split(".")[0]

    def entries(self) -> list[str]:
        """For each rank of --local, a backend and perhaps a device."""
        local = "1" if self.local is None else self.local.strip().lower()
        count = int(local) if local.isdecimal() else local.count(",") + 1
        if not 1 <= count <= MAX_LOCAL_RANKS:
            raise InputError(f"--local takes 1 to {MAX_LOCAL_RANKS} ranks, not {count}.")
        entries = [self.backend] * count if local.isdecimal() else local.split(",")
        for entry in entries:
            if entry.strip().partition(":")[0] not in ("auto", "mlx", "torch"):
                raise InputError(
                    f"--local does not know {entry!r}. Pass a count, or a list such as "
                    "mlx,torch or torch:cuda:0,torch:cuda:1."
                )
        return [entry.strip() for entry in entries]

    def placement(self, entry: str = "", natural: str | None = None) -> Placement:
        """Resolve an entry of --local. `natural` is the backend to use if no setting names one."""
        backend, _, device = entry.partition(":")
        if backend in ("", "auto"):
            backend = self.backend
        if backend == "auto" and os.environ.get("MLXCLUSTER_BACKEND", "auto") in ("", "auto"):
            backend = self.transport if self.transport in ("mlx", "torch") else natural or backend
        return Placement(choose_backend(backend), device or self.device)
