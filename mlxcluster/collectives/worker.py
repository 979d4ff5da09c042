"""Running collectives in the order of their calls, in the caller's thread or in the background."""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from mlxcluster.collectives.team import Declined, Mode
from mlxcluster.errors import ClusterError, Mismatch, Misuse, PeerLost, Timeout

T = TypeVar("T")


class Handle:
    """A collective that is under way. Its input must not be changed until it is done."""

    def __init__(self, finish: Callable[[Any], Any] | None = None) -> None:
        self._finish = finish
        self._done = threading.Event()
        self._value: Any = None
        self._error: BaseException | None = None

    def done(self) -> bool:
        return self._done.is_set()

    def wait(self, *, timeout: float | None = None) -> Any:
        """The result. After a timeout the collective goes on, and can be waited for again."""
        # In slices, because on Windows a wait without end ignores Ctrl-C.
        while not self._done.wait(0.2 if timeout is None else timeout):
            if timeout is not None:
                raise Timeout(f"The collective was not done within {timeout:g} s.")
        if self._error:
            raise self._error
        if self._finish:  # In the caller's thread, to which the arrays will belong.
            self._value, self._finish = self._finish(self._value), None
        return self._value


class Thread:
    """Runs what it is given, in order."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Handle] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], Any], finish: Callable[[Any], Any] | None = None) -> Handle:
        self._jobs.put((work, handle := Handle(finish)))
        return handle

    @property
    def is_busy(self) -> bool:
        return self._thread.is_alive()

    def stop(self, timeout_s: float) -> None:
        self._jobs.put(None)
        self._thread.join(timeout_s)

    def _serve(self) -> None:
        while job := self._jobs.get():
            work, handle = job
            try:
                handle._value = work()
            except BaseException as error:
                handle._error = error
            handle._done.set()
            del job, work, handle  # They may hold large arrays.


class Worker:
    """A process has one, for all its groups, since they share its connections."""

    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        self._lock = threading.Lock()
        self._thread: Thread | None = None
        self._last: threading.Event | None = None
        self._broken: ClusterError | None = None
        self._waited_s = self._waiting_since = 0.0

    @property
    def waited_s(self) -> float:
        since = self._waiting_since
        return self._waited_s + (time.perf_counter() - since if since else 0.0)

    def run(self, work: Callable[[], T]) -> T:
        def in_order() -> T:
            self.drain()
            return self._guard(work, False)

        return self.wait(in_order)

    def wait(self, work: Callable[[], T]) -> T:
        """Count the time that it takes as spent waiting for other ranks."""
        self._waiting_since = began = time.perf_counter()
        try:
            return work()
        finally:
            self._waiting_since = 0.0
            self._waited_s += time.perf_counter() - began

    def submit(self, work: Callable[[], T], finish: Callable[[T], Any]) -> Handle:
        self._thread = self._thread or Thread("collectives")
        handle = self._thread.submit(lambda: self._guard(work, True), finish)
        self._last = handle._done
        return handle

    def drain(self) -> None:
        while self._last and not self._last.wait(0.2):
            pass  # Bounded by the mesh's timeouts.
        self._last = None

    def stop(self) -> None:
        self._broken = Misuse("This group is closed. Call mlxcluster.init() for a new one.")
        if self._thread:
            self._thread.stop(1.0)

    def check(self) -> None:
        if self._broken:
            raise self._broken

    def _guard(self, work: Callable[[], T], in_background: bool) -> T:
        with self._lock, np.errstate(all="ignore"):  # Overflow is for the caller to judge.
            self.check()
            self._mode.in_background = in_background
            try:
                return work()
            except (Mismatch, Declined):
                raise  # Every rank stopped at the same byte, so the group can go on.
            except BaseException as error:
                cut_short = f"An earlier collective was cut short by {type(error).__name__}."
                self._broken = error if isinstance(error, PeerLost) else ClusterError(cut_short)
                raise
