"""The relay between a run and its terminal, so that the terminal can show the dashboard or close.

The run writes to a pseudo-terminal, which the relay forwards. Once the run has begun, the relay
opens the dashboard and buffers the output until that closes. After a hang-up it writes to a file.
The run is unaffected by whatever happens to the dashboard or the terminal. POSIX only.
"""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import time
from collections import deque

from mlxcluster.cli.streams import Lines, redirect_to_log, without_escapes, write_all
from mlxcluster.cluster.telemetry import registry

LOOK_S = 0.5
MAX_HELD_LINES = 5000
CTRL_C = 130
# Mouse, focus, paste and keyboard reports off, the usual screen, wrapping, and the cursor.
_RESET = b"\x1b[?1000;1003;1004;1006;1015;2004;2048l\x1b[<u\x1b[?1049l\x1b[?7;25h\x1b[0m"


class Relay:
    def __init__(self, output: int, bell: int) -> None:
        """The command closes `bell` as it exits, and then waits for this end to close."""
        self._output, self._bell, self._command = output, bell, os.getppid()
        self._dashboard: subprocess.Popen[bytes] | None = None
        self._modes = termios.tcgetattr(0)
        self._lines, self._held = Lines(), deque[bytes](maxlen=MAX_HELD_LINES)
        self._dropped = 0
        self._begun: set[str] = set()
        self._shown: set[str] = set()
        self._hung_up = False

    def run(self) -> None:
        look_at = 0.0
        while self._bell not in (ready := self._ready([self._output, self._bell], LOOK_S / 5)):
            if ready:
                self._pass_on()
            if self._dashboard and self._dashboard.poll() is not None:
                self._close_dashboard()
            if time.monotonic() > look_at and not self._hung_up:
                look_at = time.monotonic() + LOOK_S
                self._look()
        self._close_dashboard()
        deadline = time.monotonic() + 2
        while self._ready([self._output], 0.02) and time.monotonic() < deadline and self._pass_on():
            pass
        os.close(self._bell)
        while self._pass_on():  # From ranks that outlive a command which was killed.
            pass

    def _ready(self, descriptors: list[int], timeout_s: float) -> list[int]:
        return select.select(descriptors, [], [], timeout_s)[0]

    def _pass_on(self) -> bool:
        try:
            data = os.read(self._output, 1 << 16)
        except OSError:  # How Linux says that every writer has gone.
            return False
        if self._dashboard:
            lines = self._lines.feed(data)
            self._dropped += max(0, len(self._held) + len(lines) - MAX_HELD_LINES)
            self._held += lines
        else:
            self._write(data)
        return bool(data)

    def _write(self, data: bytes) -> None:
        if not self._hung_up:
            try:
                write_all(1, data)
                return
            except OSError:
                self._hung_up = True
                redirect_to_log(1)
        with contextlib.suppress(OSError):
            write_all(1, b"".join(map(without_escapes, self._lines.feed(data))))

    def _look(self) -> None:
        try:
            is_in_front = os.tcgetpgrp(0) == os.getpgrp()
            if copy_size(self._output):
                os.killpg(0, signal.SIGWINCH)
        except OSError:  # The terminal has gone, and a dashboard might not find out by itself.
            self._close_dashboard()
            return
        if self._dashboard or not is_in_front:
            return
        # A run must be seen twice, so that the screen does not flash for a brief one.
        earlier, ours = self._begun, registry.started_by(self._command, but=self._shown)
        self._begun = {entry.path.name for entry, now in ours if now["state"] == "running"}
        for run_id in sorted(earlier & self._begun)[:1]:
            self._shown.add(run_id)
            with contextlib.suppress(OSError, termios.error):
                self._modes = termios.tcgetattr(0)
                command = [sys.executable, "-m", "mlxcluster.tui.dashboard", run_id]
                self._dashboard = subprocess.Popen(command, stderr=1)

    def _close_dashboard(self) -> None:
        if not (dashboard := self._dashboard):
            return
        dashboard.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            dashboard.wait(2.0)
        dashboard.kill()
        self._dashboard, code = None, dashboard.wait()
        with contextlib.suppress(OSError, termios.error):
            if code not in (0, CTRL_C, -signal.SIGTERM):  # It could not restore the terminal.
                write_all(1, _RESET)
                if os.tcgetpgrp(0) == os.getpgrp():
                    termios.tcsetattr(0, termios.TCSANOW, self._modes)
        dropped = f"\r({self._dropped} earlier lines are not shown.)\n" * bool(self._dropped)
        held = b"".join([dropped.encode(), *self._held, self._lines.unfinished])
        self._lines, self._dropped = Lines(), 0
        self._held.clear()
        self._write(held)
        if code == CTRL_C:
            os.killpg(0, signal.SIGINT)  # As the terminal would have.


def copy_size(pseudo_terminal: int) -> bool:
    """Copy the terminal's size to the pseudo-terminal. Returns whether it changed."""
    real, ours = (fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)) for fd in (0, pseudo_terminal))
    if real != ours:
        fcntl.ioctl(pseudo_terminal, termios.TIOCSWINSZ, real)
    return real != ours


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, frame: None)  # It ends with the run.
    Relay(int(sys.argv[1]), int(sys.argv[2])).run()
