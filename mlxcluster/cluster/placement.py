"""The flags that place ranks, which every command that takes ranks shares."""

from dataclasses import dataclass
from typing import Literal

from mlxcluster.arrays import choose_backend
from mlxcluster.errors import InputError
from mlxcluster.settings import Settings, setting

MAX_LOCAL_RANKS = 64


@dataclass(frozen=True)
class Slot:
    """Where one rank computes."""

    backend: str
    device: str


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """Ranks."""

    backend: Literal["auto", "mlx", "torch"] = setting(
        "auto",
        "The framework of a rank that names none. auto reads MLXCLUSTER_BACKEND, then prefers "
        "MLX on a Mac and torch elsewhere.",
        replaces=("local", "device"),
    )
    device: str = setting(
        "auto", "The device of a rank that names none: cpu, gpu, mps or cuda:N.", metavar="NAME"
    )


@dataclass(frozen=True, kw_only=True)
class PlacementSettings(DeviceSettings):
    """Ranks."""

    local: str | None = setting(
        None,
        "Start one process per entry on this machine: mlx,torch or torch:cuda:0,torch:cuda:1, "
        "or a count. Without it there is one rank, in this process.",
        metavar="RANKS",
    )
    transport: Literal["auto", "socket"] = setting("auto", "What carries tensors between ranks.")
    timeout: float = setting(
        60.0, "A rank that is silent for this long is lost.", metavar="SECONDS", above=0
    )
    stall_timeout: float = setting(
        3600.0, "The longest wait for a rank that is alive but busy.", metavar="SECONDS", above=0
    )

    def slots(self) -> list[Slot]:
        local = "1" if self.local is None else self.local.strip().lower()
        count = int(local) if local.isdecimal() else local.count(",") + 1
        if not 1 <= count <= MAX_LOCAL_RANKS:
            raise InputError(f"--local takes 1 to {MAX_LOCAL_RANKS} ranks, not {count}.")
        entries = [self.backend] * count if local.isdecimal() else local.split(",")
        return [self._slot(entry) for entry in entries]

    def _slot(self, entry: str) -> Slot:
        backend, _, device = entry.strip().partition(":")
        if backend not in ("auto", "mlx", "torch"):
            raise InputError(
                f"--local does not know {entry!r}. Pass a count, or a list such as "
                "mlx,torch or torch:cuda:0,torch:cuda:1."
            )
        return Slot(choose_backend(backend), device or self.device)
