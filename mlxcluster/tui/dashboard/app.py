"""The Textual application: it polls for snapshots, takes keys, and repaints the lines that change.

It is one widget rather than a tree of tables and logs, since it shares its cores with the run.
"""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar

from rich.segment import Segment
from rich.style import Style
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from mlxcluster.cluster.telemetry.registry import ACTIVE, Snapshot
from mlxcluster.tui.dashboard import pages
from mlxcluster.tui.dashboard.lines import Line

POLL_S = 1.0
NO_NEWS_S = 5.0
_PAGE, _ALL = 10, 1 << 20
_OWN_COLOURS = Style(color="default", bgcolor="default")


class Canvas(Widget):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []

    def show(self, lines: list[Line]) -> None:
        before, self.lines = self.lines, lines
        changed = [y for y, line in enumerate(lines) if [line] != before[y : y + 1]]
        if changed:
            self.refresh(*(Region(0, y, self.app.size.width, 1) for y in changed))

    def render_line(self, y: int) -> Strip:
        line = self.lines[y] if y < len(self.lines) else []
        pieces = (
            Segment(text, _OWN_COLOURS + Style.parse(style or "none")) for text, style in line
        )
        return Strip(pieces).adjust_cell_length(self.size.width, _OWN_COLOURS)


class Polled(Message):
    def __init__(self, snapshot: Snapshot | None) -> None:
        super().__init__()
        self.snapshot = snapshot


class Dashboard(App[bool]):
    """Returns True if it was left by Ctrl-C. One that owns its run closes when that ends."""

    CSS = "Screen, Canvas { background: ansi_default; color: ansi_default; overflow: hidden; }"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[Any]] = [
        Binding(keys, action, priority=True)
        for keys, action in {
            "up,k": "move(-1)",
            "down,j": "move(1)",
            "pageup": f"move(-{_PAGE})",
            "pagedown": f"move({_PAGE})",
            "home": f"move(-{_ALL})",
            "end": f"move({_ALL})",
            "left": "turn(-1)",
            "right": "turn(1)",
            "enter": "open('node')",
            "l": "open('logs')",
            "s": "open('samples')",
            "question_mark": "open('help')",
            "escape": "open('overview')",
            "q": "quit",
            "ctrl+c": "interrupt",
        }.items()
    ]

    def __init__(
        self, first: Snapshot, poll: Callable[[], Snapshot | None], *, owns_run: bool = False
    ) -> None:
        """`poll` may block. It returns None while there is no new snapshot."""
        super().__init__(ansi_color=True)
        self._snapshot, self._poll, self._owns_run = first, poll, owns_run
        self._heard_at = time.monotonic()
        self._place, self._canvas, self._over = pages.Place(), Canvas(), threading.Event()
        self._text: dict[str, Any] = {}

    def compose(self) -> ComposeResult:
        yield self._canvas

    def on_mount(self) -> None:
        with contextlib.suppress(NotImplementedError, RuntimeError):  # Windows has no such thing.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.exit)
        threading.Thread(target=self._keep_polling, name="polling", daemon=True).start()
        self.set_interval(NO_NEWS_S, self._redraw_if_quiet)
        self._redraw()

    def on_unmount(self) -> None:
        self._over.set()

    def on_polled(self, message: Polled) -> None:
        if message.snapshot and message.snapshot != self._snapshot:
            self._snapshot, self._heard_at = message.snapshot, time.monotonic()
            self._redraw()
        if self._owns_run and self._snapshot["state"] not in ACTIVE:
            self.exit()

    def on_resize(self) -> None:
        self.call_later(self._redraw)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-1)

    def on_mouse_scroll_down(self) -> None:
        self.action_move(1)

    def action_move(self, by: int) -> None:
        place = self._place
        if place.page in ("overview", "node") and "queue" not in self._snapshot:
            place.cursor += by
        else:
            place.scroll = max(0, place.scroll + (-by if place.page == "logs" else by))
        self._redraw()

    def action_turn(self, by: int) -> None:
        place, choices = self._place, [None, *(row["node"] for row in self._snapshot["nodes"])]
        if place.page == "logs":
            at = choices.index(place.only_node) if place.only_node in choices else 0
            place.only_node, place.scroll = choices[(at + by) % len(choices)], 0
        elif place.page == "overview":
            place.first_plot += by
        self._redraw()

    def action_open(self, page: str) -> None:
        place, rows = self._place, self._snapshot["nodes"]
        place.only_node = rows[place.cursor]["node"] if place.page == "node" and rows else None
        place.page, place.scroll = "overview" if page == place.page else page, 0
        self._redraw()

    def action_interrupt(self) -> None:
        self.exit(True)

    def _keep_polling(self) -> None:
        while not self._over.wait(POLL_S):
            with contextlib.suppress(RuntimeError):  # The application closed meanwhile.
                self.post_message(Polled(self._poll()))

    def _redraw_if_quiet(self) -> None:
        if time.monotonic() - self._heard_at > NO_NEWS_S:
            self._redraw()

    def _redraw(self) -> None:
        # Text that someone has scrolled through stands still.
        if not self._place.scroll:
            self._text = {key: self._snapshot[key] for key in ("logs", "events", "samples")}
        quiet_s = time.monotonic() - self._heard_at
        self._canvas.show(
            pages.draw(
                self._snapshot | self._text,
                self._place,
                *self.size,
                quiet_s=quiet_s if quiet_s > NO_NEWS_S else 0,
                owns_run=self._owns_run,
            )
        )
