"""`mlxcluster train`: as a lone rank, as the launcher of several, or as one of those."""

import logging
import shlex
import socket
from pathlib import Path

from mlxcluster.arrays import load_backend
from mlxcluster.cli.forecast import show_forecast
from mlxcluster.cli.inputs import pack
from mlxcluster.cli.logs import Logs, open_console
from mlxcluster.cli.train_arguments import TrainArguments, parse_train_arguments
from mlxcluster.cluster import live
from mlxcluster.cluster.hostfile import read_hostfile
from mlxcluster.cluster.launch import launch
from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.cluster.rendezvous import join
from mlxcluster.cluster.seat import find_seat
from mlxcluster.paths import expanded
from mlxcluster.training.checkpoints import BEST, may_link
from mlxcluster.training.driver import Outcome, train
from mlxcluster.training.start import check_start
from mlxcluster.tui.progress import Progress

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> Path | None:
    """The run folder, if this process was a rank."""
    given, seat = parse_train_arguments(arguments), find_seat()
    settings, logs = given.settings, Logs(0 if seat.is_nearby else seat.rank)
    for name in () if seat.ticket else given.overruled:
        log.warning(
            f"MLXCLUSTER_{name.upper()} is ignored, since it could leave the resume less protected "
            "than its run. Pass it as a flag if you mean that."
        )
    if given.dry_run:
        _show_plan(given, Progress(open_console(seat.rank)))
        return None

    def checked_inputs() -> Parcel:
        check_start(given.plan())  # Before anyone walks to the other machines.
        return pack(given.typed | vars(settings), data_files=given.application.data_files)

    if launch(settings, seat, ["train", *arguments], checked_inputs):
        return None

    logs.display_console = console = open_console(0 if seat.is_nearby else seat.rank)
    slot, name = settings.slot(seat.entry, seat.natural_backend), seat.name or settings.cluster_name
    with live.watching(name, seat.run_id):
        xp = load_backend(slot.backend, slot.device)
        with join(seat, settings, slot) as group, Progress(console) as display:
            outcome = train(settings, given.plan, xp, seat, group, display, logs)
            outcome.group.close()
    if outcome.has_result:
        _show_outcome(given, outcome, display)
    return outcome.folder.path


def _show_outcome(given: TrainArguments, outcome: Outcome, display: Progress) -> None:
    group, folder, step, total_steps, _ = outcome
    summary, latest = given.application.outcome(folder), str(folder.path / "latest")
    commands = [folder.resume_command(group.size, None if step < total_steps else 2 * total_steps)]
    if step < total_steps:
        summary["Stopped"] = f"at step {step} of {total_steps}"
    if given.settings.hostfile:
        summary["Host"] = socket.gethostname()
    if _is_language_model(Path(latest)):
        commands.insert(0, f"mlxcluster generate --model {shlex.quote(latest)}")
    if (best := folder.path / BEST).exists() and may_link(best):
        summary["Best"] = f"{best} ({best.resolve().name})"
    display.gap()
    display.summary(summary | {"Saved": latest, "Next": "\n".join(commands)})


def _is_language_model(checkpoint: Path) -> bool:
    """Not a classifier, which has no tokenizer, nor a user's own model, which has no config."""
    is_whole = all((checkpoint / x).exists() for x in ("config.json", "tokenizer_config.json"))
    return is_whole or (checkpoint / "adapters").exists()


def _show_plan(given: TrainArguments, display: Progress) -> None:
    settings = given.settings
    if settings.hostfile:
        ranks = ", ".join(host.ssh for host in read_hostfile(expanded(settings.hostfile)))
    elif (settings.nodes or 1) > 1:
        ranks = f"{settings.slot().backend} here, and {(settings.nodes or 1) - 1} that join"
    else:
        ranks = ", ".join(settings.slot(entry).backend for entry in settings.entries())
    plan = given.plan()
    display.summary(plan.overview(ranks, check_start(plan)))
    show_forecast(plan, display)
    display.gap()
    display.summary(plan.preview)
