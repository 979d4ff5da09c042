"""A run's progress: a line per step, under which a terminal also gets a live bar."""

import re
import sys
import textwrap
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from mlxcluster.cluster.shipping.progress import Download

if TYPE_CHECKING:  # The dashboard starts sooner without the training code.
    from mlxcluster.training.application import Record, Summary

_COLUMNS = {
    "reward": "reward {:+.3f}",
    "kl": "kl {:.3f}",
    "completion_tokens": "tokens {:5.1f}",
    "loss": "loss {:+.4f}",
    "accuracy": "accuracy {:.3f}",
    "margin": "margin {:+.3f}",
    "grad_norm": "grad {:.3f}",
    "step_seconds": "{:.1f} s",
}
_HELD_OUT = ("val_reward", "val_kl", "val_loss", "val_accuracy", "val_margin")
_TO_COPY = ("Out", "Saved", "Report", "Plot", "Next")
_BLOCKS = "▁▂▃▄▅▆▇█"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Text from data or a model, with terminal control characters escaped."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def sparkline(values: Sequence[float]) -> str:
    low, high = min(values, default=0.0), max(values, default=0.0)
    return "".join(_BLOCKS[round((v - low) / (high - low or 1) * 7)] for v in values)


class Progress:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(console=console, transient=True, refresh_per_second=4)
        self._phase = "reading the data"
        self._step = self._total_steps = 0
        self._seconds: deque[float] = deque(maxlen=10)
        self._rewards: deque[float] = deque(maxlen=20)
        self._began = time.monotonic()
        self._tenth = "", 0
        self._is_shown = False
        self._download: tuple[str, float] | None = None
        Download.draw = self._draw_download

    def __enter__(self) -> "Progress":
        self._is_shown = True
        self._go_live()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_shown = False
        self._live.stop()

    def summary(self, summary: "Summary") -> None:
        width = max([6, *map(len, summary)]) + 2
        for heading, text in summary.items():
            # Paths and commands get copied, and a pipe gets searched, so those are not wrapped.
            wraps = self._console.is_terminal and heading not in _TO_COPY
            room = max(20, self._console.width - width) if wraps else sys.maxsize
            lines = [
                part
                for line in harmless(text).split("\n")
                for part in textwrap.wrap(line, room, break_on_hyphens=False) or [""]
            ]
            self._print(
                Text.assemble((heading.ljust(width), "bold"), ("\n" + " " * width).join(lines))
            )

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
        for i, name in enumerate(header):
            table.add_column(Text(name), justify="right" if i else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(harmless(cell)) for cell in row))
        self._console.print(table)

    def count(self, what: str, done: int, total: int) -> None:
        """Progress through work that has no steps. A pipe gets a line for each tenth."""
        tenth = what, 10 * done // max(total, 1)
        if not self._console.is_interactive and tenth != self._tenth:
            self._print(Text(f"{what} {done}/{total}"))
        self._tenth, self._phase = tenth, f"{what} {done}/{total}"
        self._step, self._total_steps = done, total

    def gap(self) -> None:
        self._print(Text())

    def start(self, step: int, total_steps: int) -> None:
        self._step, self._total_steps = step, total_steps
        self.gap()

    def phase(self, what: str) -> None:
        self._phase = what

    def metrics(self, line: "Record") -> None:
        self._step = line["step"]
        where = f"step {self._step:>{len(str(self._total_steps))}}/{self._total_steps}"
        if "loss" not in line:
            held_out = [f"{k} {line[k]:+.3f}" for k in _HELD_OUT if line.get(k) is not None]
            self._print(Text("  ".join([where, *held_out]), style="cyan"))
            return
        self._seconds.append(line["step_seconds"])
        if line.get("reward") is not None:
            self._rewards.append(line["reward"])
        cells = [form.format(line[k]) for k, form in _COLUMNS.items() if line.get(k) is not None]
        self._print(Text("  ".join([where, *cells])))

    def _go_live(self) -> None:
        if self._console.is_interactive:
            self._live.update(self)
            self._live.start()

    def _draw_download(self, download: tuple[str, float] | None) -> None:
        self._download = download
        if download:
            self._go_live()
        elif not self._is_shown:
            self._live.stop()

    def __rich__(self) -> RenderableType:
        row = Table.grid(padding=(0, 1))
        if download := self._download:
            bar = ProgressBar(1.0, download[1], width=24, complete_style="cyan")
            row.add_row(self._spinner, bar, Text(download[0]))
            return row
        cells: list[RenderableType] = [self._spinner, Text(self._phase.ljust(10))]
        clock = _duration(time.monotonic() - self._began)
        if seconds := list(self._seconds):
            left_s = (self._total_steps - self._step) * sum(seconds) / len(seconds)
            clock += f", {_duration(left_s)} left"
        if self._total_steps:
            cells.append(
                ProgressBar(self._total_steps, self._step, width=16, complete_style="cyan")
            )
        cells.append(Text(clock))
        if len(rewards := list(self._rewards)) > 1 and not self._console.options.ascii_only:
            cells.append(Text.assemble("reward ", (sparkline(rewards), "green")))
        row.add_row(*cells)
        return row

    def _print(self, text: Text) -> None:
        self._console.print(text, soft_wrap=True)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")
