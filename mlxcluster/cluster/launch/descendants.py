"""Ending a process together with everything that it started."""

import contextlib
import time
from collections.abc import Container

import psutil

SCAN_S = 1.0
# The longest wait for killed processes to be gone.
KILL_S = 10.0


class Descendants:
    """The processes below `pid`. They are noted as they appear, as an orphan gets a new parent."""

    def __init__(self, pid: int, waited_for: Container[int] = ()) -> None:
        """Zombies are reaped, except those in `waited_for`, whose exit codes the caller wants."""
        self._waited_for = waited_for
        self._root: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):  # It may have ended already.
            self._root = psutil.Process(pid)
        self._alive: set[psutil.Process] = set()
        self._scanned_at = 0.0

    def track(self) -> None:
        """Cheap enough to call in a polling loop."""
        if time.monotonic() - self._scanned_at > SCAN_S:
            self.scan()

    def scan(self) -> set[psutil.Process]:
        self._scanned_at = time.monotonic()
        with contextlib.suppress(psutil.Error):
            self._alive.update(self._root.children(recursive=True) if self._root else ())
        self._alive = set(filter(self._is_alive, self._alive))
        return self._alive

    def kill(self, grace_s: float = 0.0) -> None:
        """Send SIGTERM, and SIGKILL after `grace_s`. Returns once they are gone."""
        kill_at, asked = time.monotonic() + grace_s, set[psutil.Process]()
        while self.scan() and time.monotonic() < kill_at + KILL_S:
            for process in self._alive:
                with contextlib.suppress(psutil.Error):
                    if time.monotonic() >= kill_at:
                        process.kill()
                    elif process not in asked:
                        asked.add(process)
                        process.terminate()
            time.sleep(0.01)

    def _is_alive(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return True
            if process.pid not in self._waited_for:
                process.wait(0)
        return False
