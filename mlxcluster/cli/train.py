"""`mlxcluster train`: as a lone rank, as the launcher of several, or as one of those."""

import functools
import logging
import shlex
import socket
from pathlib import Path
from subprocess import DEVNULL

from mlxcluster.arrays import load_backend
from mlxcluster.cli.forecast import show_forecast
from mlxcluster.cli.inputs import pack
from mlxcluster.cli.logs import Logs, open_console
from mlxcluster.cli.train_arguments import TrainArguments, parse_train_arguments
from mlxcluster.cluster import telemetry
from mlxcluster.cluster.launch.hostfile import read_hostfile
from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.cluster.launch.start import launch
from mlxcluster.cluster.launch.supervisor import Timeouts, run_local, start_rank
from mlxcluster.cluster.rendezvous.join import join
from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.lm import ModelSettings
from mlxcluster.paths import expanded
from mlxcluster.training.checkpoints import BEST, may_link
from mlxcluster.training.driver import Outcome, train
from mlxcluster.training.start import check_start
from mlxcluster.tui.progress import Progress

log = logging.getLogger(__name__)


def run(arguments: list[str]) -> Path | None:
    """The run folder, if this process was a rank."""
    given, rank_env = parse_train_arguments(arguments), read_rank_env()
    settings, logs = given.settings, Logs(0 if rank_env.is_nearby else rank_env.rank)
    for name in () if rank_env.spec else given.overruled:
        log.warning(
            f"MLXCLUSTER_{name.upper()} is ignored, since it could leave the resume less protected "
            "than its run. Pass it as a flag if you mean that."
        )
    if given.dry_run:
        _show_plan(given, Progress(open_console(rank_env.rank)))
        return None

    def checked_inputs() -> FileBundle:
        # Fail before the user sets up other machines.
        if isinstance(settings, ModelSettings):
            _dry_run_apart(arguments)
        else:
            check_start(given.plan())
        return pack(given.typed | vars(settings), data_files=given.application.data_files)

    if launch(settings, rank_env, ["train", *arguments], checked_inputs):
        return None

    logs.display_console = console = open_console(0 if rank_env.is_nearby else rank_env.rank)
    placement = settings.placement(rank_env.entry, rank_env.natural_backend)
    with telemetry.watching(rank_env.name or settings.cluster_name, rank_env.run_id):
        xp = load_backend(placement.backend, placement.device)
        with join(rank_env, settings, placement) as group, Progress(console) as display:
            outcome = train(settings, given.plan, xp, rank_env, group, display, logs)
            outcome.group.close()
    if outcome.has_result:
        _show_outcome(given, outcome, display)
    return outcome.folder.path


def _dry_run_apart(arguments: list[str]) -> None:
    """Check the plan in a subprocess, or the launcher would keep 300 MB of libraries loaded."""
    words = ["train", *arguments, "--dry-run"]
    start = functools.partial(start_rank, words, stdout=DEVNULL, stderr=DEVNULL)
    run_local([""], start, Timeouts())


def _show_outcome(given: TrainArguments, outcome: Outcome, display: Progress) -> None:
    group, folder, step, total_steps, _, parallel = outcome
    summary, latest = given.application.outcome(folder), str(folder.path / "latest")
    more_steps = None if step < total_steps else 2 * total_steps
    commands = [folder.resume_command(group.size, more_steps, parallel=parallel)]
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
        ranks = f"{settings.placement().backend} here, and {(settings.nodes or 1) - 1} that join"
    else:
        ranks = ", ".join(settings.placement(entry).backend for entry in settings.entries())
    plan = given.plan()
    display.summary(plan.overview(ranks, check_start(plan)))
    show_forecast(plan, display)
    display.gap()
    display.summary(plan.preview)
