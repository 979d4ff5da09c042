"""Lets long-running commands survive the loss of their terminal."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable

from mlxcluster.cli.detach import detach
from mlxcluster.cli.streams import make_lasting
from mlxcluster.cluster.keys import home
from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.errors import InputError
from mlxcluster.paths import NEUTRAL_FOLDER

COMMANDS = ("train", "run", "start", "join", "serve", "up")
NO_TUI, DETACH = "--no-tui", "--detach"
FLAGS = {
    NO_TUI: "Plain lines, instead of the dashboard.",
    DETACH: "Go on in the background, once the run has started.",
}


def run_in_terminal(command: str, arguments: list[str], run: Callable[[list[str]], None]) -> None:
    """Handle the flags above, and call `run` without them, so that no rank or node gets them."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    ours = set(arguments[:cut])
    rest = [word for word in arguments[:cut] if word not in FLAGS] + arguments[cut:]
    if command == "train" and ours & {"-h", "--help"}:
        return run(rest)
    if ours & {"-h", "--help", "--help-all"}:
        try:
            return run(rest)
        finally:
            print("\nThe terminal:", *(f"  {k:22}{text}" for k, text in FLAGS.items()), sep="\n")
    rank_env = read_rank_env()
    make_lasting(to_dashboard=command in ("run", "start"))
    if rank_env.size > 1 or rank_env.spec:  # Its launcher decides what a hang-up means.
        if DETACH in ours:
            raise InputError(
                f"{DETACH} is not for one of {rank_env.size} ranks. Detach its launcher."
            )
        return run(rest)
    if DETACH in ours and "--dry-run" not in ours:
        return detach(command, rest)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Ranks inherit this.
    if not ours & {NO_TUI, "--dry-run"} and os.name == "posix" and has_screen():
        with contextlib.suppress(OSError):
            _start_relay()
    return run(rest)


def has_screen() -> bool:
    streams = (sys.stdin, sys.stdout)
    return all(x and x.isatty() for x in streams) and os.environ.get("TERM") != "dumb"


def _start_relay() -> None:
    """From here on, what this process and its children print goes through `relay.py`."""
    import tty

    from mlxcluster.cli.relay import copy_size

    theirs, ours = os.openpty()
    tty.setraw(ours)  # The real terminal adds the carriage returns.
    copy_size(theirs)
    bell, their_bell = socket.socketpair()
    passed = (theirs, their_bell.fileno())
    interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the run.
    try:
        subprocess.Popen(
            [sys.executable, "-m", "mlxcluster.cli.relay", *map(str, passed)],
            pass_fds=passed,
            cwd=NEUTRAL_FOLDER,
            env=os.environ | {"MLXCLUSTER_HOME": str(home().absolute())},
        )
    finally:
        signal.signal(signal.SIGINT, interrupt)
        os.close(theirs)
        their_bell.close()
    for descriptor in filter(os.isatty, (1, 2)):
        os.dup2(ours, descriptor)
    os.close(ours)
    atexit.register(_await_relay, bell, os.getpid())


def _await_relay(bell: socket.socket, owner: int) -> None:
    """Wait for the relay at exit, so that the shell's prompt comes after the last line."""
    if os.getpid() != owner:
        return
    with contextlib.suppress(OSError, ValueError, KeyboardInterrupt), bell:
        sys.stdout.flush()
        sys.stderr.flush()
        bell.shutdown(socket.SHUT_WR)
        bell.settimeout(10)
        bell.recv(1)
