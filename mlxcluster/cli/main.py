"""The `mlxcluster` command."""

import argparse
import functools
import gc
import importlib
import io
import sys
import traceback
from collections.abc import Sequence

from mlxcluster import __version__
from mlxcluster.cli import terminal
from mlxcluster.cluster.launch.interrupts import already_stopping, bound_exit, stop_on_signals
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.cluster.launch.supervisor import INTERRUPTED, ExitReport
from mlxcluster.errors import ClusterError, OutOfMemory, is_out_of_memory
from mlxcluster.tui.progress import harmless

# Each is a module of this package, with a `COMMAND` or its own `run(arguments)`.
COMMANDS = {
    "train": "train a model, on one rank or several",
    "run": "run a Python script of your own, on one rank or several",
    "start": "the same, as in: start train.py -n 3",
    "join": "work as a node of a cluster on the local network",
    "status": "list the clusters nearby",
    "dashboard": "watch a live run, or look at a finished one",
    "stop": "have a run save and end",
    "peers": "list or forget the machines that this one has paired with",
    "up": "keep a queue of jobs, which other machines join as workers",
    "submit": "run a command on a worker, with its files",
    "job": "list, inspect or cancel jobs",
    "worker": "list a queue's workers",
    "resources": "show what this machine can offer a job",
    "gc": "remove old jobs and cached files",
    "eval": "measure a model, or compare two measurements",
    "serve": "serve a model, with OpenAI's API and a chat page",
    "generate": "try a model or a checkpoint on a prompt",
    "export": "turn a checkpoint into a model folder or a GGUF file",
    "plot": "draw the curves of runs",
    "doctor": "check this machine's backends and networks",
    "bench": "measure the links between ranks",
}
_SAME_AS = {"start": "run"}


def main(argv: Sequence[str] | None = None) -> int:
    """With no `argv` it is the process's command, and the process is about to exit."""
    if argv is not None:
        return _run(list(argv))
    bound_exit(code := _run(sys.argv[1:]))
    return code


def _run(arguments: list[str]) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A completion may hold any character.
            stream.reconfigure(errors="backslashreplace")
    spec = LaunchSpec.take()
    try:
        stop_on_signals(spec)  # A launcher that has given up already interrupts at once.
        command = _parser().parse_args(arguments[:1] or ["--help"]).command
        if command not in ("run", "start"):  # A script keeps Python's settings.
            # Full collections would take a tenth of the time that importing the frameworks does.
            gc.set_threshold(*gc.get_threshold()[:2], 200)
        module = importlib.import_module(f"mlxcluster.cli.{_SAME_AS.get(command, command)}")
        run = module.run
        if hasattr(module, "COMMAND"):
            from mlxcluster.cli.run_command import run_command  # Lazy, so `submit` starts sooner.

            run = functools.partial(run_command, module.COMMAND, [command])
        if command in terminal.COMMANDS:
            terminal.run_in_terminal(command, arguments[1:], run)
        else:
            run(arguments[1:])
    except (Exception, KeyboardInterrupt) as error:
        already_stopping()
        report = _explain(error, spec)
        if spec:
            report.publish(spec)
        else:
            prefix = "" if report.exit_code == INTERRUPTED else "error: "
            print(prefix + harmless(report.message), file=sys.stderr)
        return report.exit_code
    if arguments[0] not in ("run", "start"):  # A script's threads may still be at work.
        already_stopping()
    return 0


def evaluate_summarization() -> int:
    return main(["eval", "summarization", *sys.argv[1:]])


def evaluate_gsm8k() -> int:
    return main(["eval", "gsm8k", *sys.argv[1:]])


def compare_eval_runs() -> int:
    return main(["eval", "compare", *sys.argv[1:]])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlxcluster",
        description="Train language models on the computers you own, MLX and torch in one job.",
        epilog="Start with: mlxcluster train --algo grpo",
    )
    parser.add_argument("--version", action="version", version=f"mlxcluster {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    return parser


def _explain(error: BaseException, spec: LaunchSpec | None) -> ExitReport:
    if isinstance(error, ClusterError | KeyboardInterrupt):
        return ExitReport.of(error)
    who = f"rank {spec.rank}" if spec else "mlxcluster"
    if is_out_of_memory(error):
        return ExitReport(str(OutOfMemory.of(who)), 1)
    if "ImpactingInteractivity" in str(error):  # Metal's watchdog, which some Macs do not relax.
        advice = "Let the display sleep while it runs, or lower --micro-batch."
        return ExitReport(f"macOS stopped the GPU work of {who} for the display. {advice}", 1)
    details = "".join(traceback.format_exception(error)).rstrip()
    return ExitReport(f"{who} failed unexpectedly. Please report this:\n{details}", 1)
