"""Turning every request to stop into one KeyboardInterrupt, so that one path saves and exits."""

import _thread
import contextlib
import functools
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import ClassVar

from mlxcluster.cluster.launch.spec import LaunchSpec

# Signals this close together are one request, sent to the process and to its group.
ECHO_S = 1.0
# How long a rank that cannot stop by itself outlives its launcher.
ORPHAN_S = 120.0
GRACE_S = 20.0
EXIT_S = 10.0

has_abandoned_work = threading.Event()
_stopping_since: float | None = None


class Deferral:
    """Inside this context, a request to stop is deferred for up to `GRACE_S`."""

    current: ClassVar["Deferral | None"] = None

    def __init__(self) -> None:
        self.is_asked = False
        self._timer = threading.Timer(GRACE_S, self._run_out)
        self._timer.daemon = True

    def __enter__(self) -> "Deferral":
        Deferral.current = self
        return self

    def __exit__(self, *_: object) -> None:
        Deferral.current = None
        self._timer.cancel()
        if self.is_asked:
            already_stopping()
            raise KeyboardInterrupt

    def note(self) -> None:
        if not self.is_asked:
            self.is_asked = True
            self._timer.start()

    def hold(self) -> None:
        """Cancel the deadline: the step is done, and saving may take as long as it needs."""
        self._timer.cancel()

    def _run_out(self) -> None:
        Deferral.current = None
        interrupt_main()


def stop_on_signals(spec: LaunchSpec | None) -> None:
    """Install the handlers. A second Ctrl-C, here or in the launcher, abandons the save."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        if Deferral.current:
            Deferral.current.note()
        elif _stopping_since is None or (not spec and time.monotonic() - _stopping_since > ECHO_S):
            already_stopping()
            raise KeyboardInterrupt

    def ask_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised inside a finalizer."""
        global _stopping_since  # noqa: PLW0603
        if lost.exc_type is not KeyboardInterrupt:
            return usual_hook(lost)
        _stopping_since = None
        threading.Timer(0.05, interrupt_main).start()

    usual_hook, sys.unraisablehook = sys.unraisablehook, ask_again
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, interrupt)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=functools.partial(_restore_signals, interrupt))
    if spec:
        threading.Thread(target=_follow_launcher, args=(spec,), daemon=True).start()


def _restore_signals(ours: object) -> None:
    """A forked worker must die of `terminate()`, as it would in any Python program."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is ours:
            usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, usual)


def already_stopping() -> None:
    """Ignore the launcher's request to stop from now on, so that the last checkpoint completes."""
    global _stopping_since  # noqa: PLW0603  (signal handlers belong to the process)
    _stopping_since = _stopping_since or time.monotonic()


def bound_exit(code: int) -> None:
    """At exit Python waits for thread pools and child processes, even for an abandoned call's."""
    if has_abandoned_work.is_set():
        sys.stdout.flush()
        timer = threading.Timer(EXIT_S, os._exit, [code])
        timer.daemon = True
        timer.start()


def interrupt_main() -> None:
    """Raise KeyboardInterrupt in the main thread, from any thread."""
    if hasattr(signal, "pthread_kill"):  # A real signal also wakes a sleep or a blocked read.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    else:
        _thread.interrupt_main()


def _follow_launcher(spec: LaunchSpec) -> None:
    with contextlib.suppress(OSError), spec.launcher_lock():
        pass
    interrupt_main()
    time.sleep(ORPHAN_S)
    os._exit(1)
