"""`mlxcluster train`: as a lone rank, as the launcher of several, or as one of those."""

import shlex
import sys

from mlxcluster.arrays import load_backend
from mlxcluster.cli.logs import Logs, open_console
from mlxcluster.cli.request import Request, parse_request
from mlxcluster.cluster.local import launch
from mlxcluster.cluster.rendezvous import Ticket, join
from mlxcluster.training.job import check_start, train
from mlxcluster.tui.progress import Progress


def run(arguments: list[str], ticket: Ticket | None) -> None:
    request = parse_request(arguments)
    slots = request.settings.slots()
    if request.settings.local and not ticket and not request.dry_run:
        launch([sys.executable, "-m", "mlxcluster", "train", *arguments], len(slots))
        return

    rank = ticket.rank if ticket else 0
    logs = Logs(rank)
    console = open_console(rank)
    if request.dry_run:
        _show_plan(request, Progress(console))
        return

    xp = load_backend(slots[rank].backend, slots[rank].device)
    with join(ticket, request.settings) as group:
        plan = request.plan()
        with Progress(console) as display:
            folder = train(plan, xp, group, display, logs.write_to)
    if rank == 0:
        display.gap()
        latest = str(folder.path / "latest")
        commands = [
            f"mlxcluster generate --model {shlex.quote(latest)}",
            f"{folder.resume_command} --steps {2 * plan.total_steps}",
        ]
        outcome = request.application.outcome(folder)
        display.summary(outcome | {"Saved": latest, "Next": "\n".join(commands)})


def _show_plan(request: Request, display: Progress) -> None:
    plan = request.plan()
    ranks = ", ".join(slot.backend for slot in request.settings.slots())
    display.summary(plan.overview(ranks, check_start(plan)))
    display.gap()
    display.summary(plan.preview)
