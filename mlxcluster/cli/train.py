"""`mlxcluster train`: as a lone rank, as the launcher of several, or as one of those."""

import os
import sys

from rich.console import Console

from mlxcluster.arrays import load_backend
from mlxcluster.cli.logs import Logs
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
    console = Console(quiet=rank > 0, highlight=False)
    if rank > 0 or not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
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
        more = f"{folder.resume_command} --steps {2 * plan.total_steps}"
        outcome = request.application.outcome(folder)
        display.summary(outcome | {"Saved": str(folder.path / "latest"), "Next": more})


def _show_plan(request: Request, display: Progress) -> None:
    plan = request.plan()
    ranks = ", ".join(slot.backend for slot in request.settings.slots())
    display.summary(plan.overview(ranks, check_start(plan)))
    display.gap()
    display.summary(plan.preview)
