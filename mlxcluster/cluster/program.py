"""A user's own program as a rank: its group, and how it ends."""

import atexit
import os
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any

from mlxcluster.cluster import telemetry
from mlxcluster.cluster.launch.interrupts import already_stopping
from mlxcluster.cluster.launch.output import label_output
from mlxcluster.cluster.launch.rank_env import RankEnv, read_rank_env
from mlxcluster.cluster.launch.supervisor import Timeouts
from mlxcluster.cluster.placement import (
    LinkSettings,
    Placement,
    PlacementSettings,
    links_from_environment,
)
from mlxcluster.cluster.rendezvous.join import join
from mlxcluster.collectives import Group
from mlxcluster.errors import ClusterError, InputError, PeerLost

# How long a program that is asked to stop may take.
PROGRAM_STOP_S = 10.0

_group: Group | None = None
_joined_as: tuple[RankEnv, PlacementSettings, Placement] | None = None
# The flags of `mlxcluster run`.
DEFAULTS: dict[str, Any] = {}


def init(
    *,
    backend: str | None = None,
    device: str | None = None,
    transport: str | None = None,
    encrypt: bool | None = None,
    timeout: float | None = None,
) -> Group:
    """Join the job that this process was started in. Run alone, it is a group of one.

    An argument wins over the flag or the variable of its name. While the group is open, another
    call gives the same one. It closes at the end of a `with` block, or when the process exits.
    """
    global _joined_as
    if _group and not _group.closed:
        return _group
    given = {"transport": transport, "encrypt": encrypt, "timeout": timeout}
    arguments = PlacementSettings.check({k: v for k, v in given.items() if v is not None}, "init()")
    settings = PlacementSettings.merge(links_from_environment(), DEFAULTS, arguments)
    rank_env = read_rank_env()
    named = PlacementSettings.check({"backend": backend or "auto"}, "init()")["backend"]
    in_entry, _, on_device = rank_env.entry.partition(":")
    entry = f"{named if backend else in_entry}:{device or on_device}"
    placement = settings.placement(entry, _imported() or rank_env.natural_backend)
    _joined_as, group = (rank_env, settings, placement), join(rank_env, settings, placement)
    go_on_with(group)
    telemetry.attach(group)
    atexit.unregister(_leave_at_exit)
    atexit.register(_leave_at_exit)
    return group


def joined_as() -> tuple[RankEnv, PlacementSettings, Placement]:
    assert _joined_as, "init() comes first"
    return _joined_as


def go_on_with(group: Group) -> None:
    """Make `init()` return this group from now on."""
    global _group  # noqa: PLW0603
    _group = group


def current() -> Group | None:
    return _group if _group and not _group.closed else None


def report(**metrics: Any) -> None:
    """Show how this rank is doing, such as `report(step=step, loss=loss)`."""
    plain = {name: x.tolist() if hasattr(x, "tolist") else x for name, x in metrics.items()}
    telemetry.report(plain)
    shown = (f"{name} {f'{x:.4g}' if isinstance(x, float) else x}" for name, x in plain.items())
    print("  ".join(shown), flush=True)


def script_timeouts(settings: LinkSettings | None = None) -> Timeouts:
    """For a launcher whose ranks run a user's script. `settings` default to the environment's."""
    settings = settings or LinkSettings(**links_from_environment())
    return Timeouts(PROGRAM_STOP_S, settings.stall_timeout)


def run_program(main: Callable[[], object], rank_env: RankEnv, defaults: dict[str, Any]) -> None:
    """Raises a ClusterError that holds the traceback. `defaults` are settings for `init`.

    If it ends well, its group stays open for its threads and exit handlers.
    """
    DEFAULTS.update(defaults)
    if rank_env.size > 1:
        label_output(rank_env.rank)
    try:
        main()
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return
        already_stopping()
        _leave(error)
        if isinstance(error, KeyboardInterrupt | PeerLost):
            raise
        raise _failure(error, f"rank {rank_env.rank} ({socket.gethostname()})") from None


def _failure(error: BaseException, who: str) -> ClusterError:
    if isinstance(error, SystemExit):
        code = error.code if isinstance(error.code, int) else 1
        failure = ClusterError(
            f"{who} exited with code {code}" if code == error.code else f"{who}: {error.code}"
        )
        failure.exit_code = code % 256 or 1
        return failure
    if isinstance(error, InputError):
        return error
    lines = traceback.format_exception(type(error), error, _from_the_program(error.__traceback__))
    return ClusterError(f"{who} failed:\n{''.join(lines).rstrip()}")


def _from_the_program(frames: TracebackType | None) -> TracebackType | None:
    """The traceback without mlxcluster's leading frames."""
    ours = f"{Path(__file__).parents[1]}{os.sep}"
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return frames


def _imported() -> str | None:
    """The program's framework, if it has imported just one."""
    found = [
        name for name, module in (("mlx", "mlx.core"), ("torch", "torch")) if module in sys.modules
    ]
    return found[0] if len(found) == 1 else None


def _leave(error: BaseException | None) -> None:
    if _group:
        _group.__exit__(None, error, None)


def _leave_at_exit() -> None:
    _leave(getattr(sys, "last_value", None))


def _disown() -> None:
    if _group:
        _group.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
