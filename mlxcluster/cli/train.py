"""`mlxcluster train`: as a lone rank, as the launcher of several, or as one of those."""

import shlex
from pathlib import Path

from mlxcluster.arrays import load_backend
from mlxcluster.cli.inputs import pack
from mlxcluster.cli.logs import Logs, open_console
from mlxcluster.cli.request import Request, parse_request
from mlxcluster.cluster.hostfile import read_hostfile
from mlxcluster.cluster.launch import launch
from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.cluster.rendezvous import join
from mlxcluster.cluster.seat import find_seat
from mlxcluster.training.job import check_start, train
from mlxcluster.tui.progress import Progress


def run(arguments: list[str]) -> None:
    request, seat = parse_request(arguments), find_seat()
    settings, logs = request.settings, Logs(seat.rank)
    if request.dry_run:
        _show_plan(request, Progress(open_console(seat.rank)))
        return

    def checked_inputs() -> Parcel:
        check_start(request.plan())  # Before anyone walks to the other machines.
        return pack(request.typed | vars(settings))

    if launch(settings, seat, ["train", *arguments], checked_inputs):
        return

    console, slot = open_console(seat.rank), settings.slot(seat.entry, seat.natural_backend)
    xp = load_backend(slot.backend, slot.device)
    with join(seat, settings, slot) as group:
        plan = request.plan()
        with Progress(console) as display:
            folder = train(plan, xp, group, display, logs.write_to)
    if seat.rank == 0:
        display.gap()
        latest = str(folder.path / "latest")
        commands = [
            f"mlxcluster generate --model {shlex.quote(latest)}",
            f"{folder.resume_command} --steps {2 * plan.total_steps}",
        ]
        outcome = request.application.outcome(folder)
        display.summary(outcome | {"Saved": latest, "Next": "\n".join(commands)})


def _show_plan(request: Request, display: Progress) -> None:
    settings = request.settings
    if settings.hostfile:
        ranks = ", ".join(host.ssh for host in read_hostfile(Path(settings.hostfile).expanduser()))
    elif (settings.nodes or 1) > 1:
        ranks = f"{settings.slot().backend} here, and {(settings.nodes or 1) - 1} that join"
    else:
        ranks = ", ".join(settings.slot(entry).backend for entry in settings.entries())
    plan = request.plan()
    display.summary(plan.overview(ranks, check_start(plan)))
    display.gap()
    display.summary(plan.preview)
