"""Where log records go: all to the rank's file and the dashboard, and some to the terminal."""

import logging
import logging.handlers
import os
from pathlib import Path

from rich.console import Console
from rich.text import Text

from mlxcluster.cluster import telemetry
from mlxcluster.tui.progress import harmless

_PACKAGES = ("mlxcluster", "applications", "evaluation", "torch_compat")
# Other messages are the same on every rank, so only the leader shows them.
_ABOUT_THIS_RANK = (
    "mlxcluster.backends",
    "mlxcluster.cluster.elastic",
    "mlxcluster.cluster.shipping.progress",
    "mlxcluster.lm.budget",
)


def open_console(rank: int) -> Console:
    """Silent on all ranks but the leader, as are the hub's download bars."""
    console = Console(quiet=rank > 0, highlight=False)
    if rank > 0 or not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return console


class Logs(logging.Handler):
    def __init__(self, rank: int) -> None:
        super().__init__(logging.INFO)
        self._speaks = rank == 0
        self.display_console: Console | None = None
        self._console = Console(stderr=True, highlight=False)
        # Holds what is logged before the run folder exists.
        self._to_file = logging.handlers.MemoryHandler(capacity=1)
        logging.raiseExceptions = False  # A full disk is reported once, by the checkpoint writer.
        for name in _PACKAGES:
            logger = logging.getLogger(name)
            logger.setLevel(logging.DEBUG)
            logger.handlers = [self, self._to_file, _ToDashboard()]
            logger.propagate = False

    def speak(self, is_on: bool) -> None:
        """Turn terminal output on or off. One rank per terminal prints; which may change."""
        self._speaks = is_on
        if self.display_console:
            self.display_console.quiet = not is_on

    def write_to(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)  # On another host than the leader's.
        target = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
        target.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._to_file.setTarget(target)
        self._to_file.flush()

    def emit(self, record: logging.LogRecord) -> None:
        if self._speaks or record.name.startswith(_ABOUT_THIS_RANK):
            label = "warning: " if record.levelno >= logging.WARNING else ""
            text = Text.assemble((label, "yellow"), harmless(record.getMessage()))
            self._outlet().print(text, soft_wrap=True)

    def _outlet(self) -> Console:
        """Where to print. On a terminal, only the display's console keeps its live line intact."""
        display = self.display_console
        if display and display.is_interactive and not display.quiet and self._console.is_terminal:
            return display
        return self._console


class _ToDashboard(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not isinstance(record.msg, dict):  # A step's metrics reach the dashboard separately.
            kind = "warning" if record.levelno >= logging.WARNING else record.levelname.lower()
            telemetry.log(record.getMessage(), kind)
