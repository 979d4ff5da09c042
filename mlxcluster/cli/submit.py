"""`mlxcluster submit -- COMMAND`. It imports little, to start quickly."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlxcluster import units
from mlxcluster.cli.flags import Parser
from mlxcluster.errors import InputError
from mlxcluster.jobs import attach, files
from mlxcluster.jobs.client import Client
from mlxcluster.jobs.spec import MAX_NODES, MAX_PROCESSES, CallSettings
from mlxcluster.paths import expanded
from mlxcluster.settings import read_yaml, setting
from mlxcluster.tui.progress import harmless

PROG = "mlxcluster submit"
EXAMPLE = f"{PROG} --source job/ -- bash report.sh"


@dataclass(frozen=True, kw_only=True)
class SubmitSettings(CallSettings):
    """The job."""

    source: str | None = setting(
        None, "A folder to send. The command runs in the copy.", metavar="DIR"
    )
    input: tuple[str, ...] = setting(
        (), "A file or folder to send as well, and its name there.", metavar="PATH[:NAME]"
    )
    out: str = setting(files.OUTPUTS, "Where to put what it writes under outputs/.", metavar="DIR")
    nodes: int = setting(
        1, "Run it on this many workers at once.", at_least=1, at_most=MAX_NODES, aliases=("-n",)
    )
    processes: int = setting(
        1, "Run it this many times on each, as ranks.", at_least=1, at_most=MAX_PROCESSES
    )
    detach: bool = setting(False, "Print the job's id, and return without waiting for it.")


def run(arguments: list[str]) -> None:
    settings, command = _parse(arguments)
    spec = settings.spec(
        shlex.join(command), command=command, nodes=settings.nodes, processes=settings.processes
    )
    bundle = files.pack(settings.source, settings.input, lambda text: say(f"warning: {text}"))
    if (out := expanded(settings.out)).exists() and not out.is_dir():
        raise InputError(f"{out} is not a folder, so the outputs cannot go there. Pass --out DIR.")
    for line in bundle.left_out():
        say(line)
    with contextlib.closing(Client(settings.target)) as client:
        job = client.submit(spec, bundle)
        if settings.detach:
            print(job)
            say(f"Next: mlxcluster job logs {job} --follow, and mlxcluster job fetch {job}")
            return
        with ending_quietly_on_a_closed_pipe():
            end, brought = attach.attend(client, job, settings.nodes, out, say)
    tell_of(brought, out)
    attach.raise_unless_succeeded(end)


def say(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def tell_of(brought: list[Path], out: Path) -> None:
    if len(brought) > 3:
        say(f"Brought back {units.count(len(brought), 'file')}, in {out}.")
    elif brought:
        say(f"Brought back {', '.join(map(str, brought))}")


@contextlib.contextmanager
def ending_quietly_on_a_closed_pipe() -> Iterator[None]:
    """Exit quietly when the reader has gone, as under `| head`."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None


def _parse(arguments: list[str]) -> tuple[SubmitSettings, list[str]]:
    parser = Parser(
        PROG,
        usage=f"{PROG} [flags] -- COMMAND [ARGUMENT ...]",
        description="Run a command on a worker. Its output and its exit code come back here, and "
        f"so do the files that it writes under outputs/. For example: {EXAMPLE}",
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags win.")
    parser.add_settings(SubmitSettings)
    if "--" not in arguments and not {"-h", "--help"} & set(arguments):
        arguments = ["--"]
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    flags, command = parser.given(arguments[:cut]), arguments[cut + 1 :]
    if not command or not command[0]:
        raise InputError(f"Put the command after --, as in: {EXAMPLE}")
    file = flags.pop("config", None)
    from_file = SubmitSettings.check(read_yaml(expanded(file)), file) if file else {}
    return SubmitSettings.merge(from_file, SubmitSettings.check(flags)), command
