"""A download's progress: a bar on a terminal, lines in the log, and a status on the dashboard."""

import logging
import time
from collections.abc import Callable
from typing import ClassVar

from mlxcluster import units
from mlxcluster.cluster import telemetry

log = logging.getLogger(__name__)

LINE_S = 30.0


class Download:
    # Draws the bar from a label and the share that is done, or with None removes it.
    draw: ClassVar[Callable[[tuple[str, float] | None], None] | None] = None

    def __init__(self, what: str, origin: str) -> None:
        self._what, self._origin = what, origin
        self._next_line_at: float | None = None

    def __enter__(self) -> "Download":
        return self

    def __exit__(self, *_: object) -> None:
        if self._next_line_at is not None:
            telemetry.update(status="loading")
        if Download.draw:
            Download.draw(None)

    def advance_to(self, done: int, total: int) -> None:
        amount, share = f"{units.size(done)} of {units.size(total)}", done / max(total, done, 1)
        if self._next_line_at is None:
            log.info(f"Fetching {self._what} ({units.size(total)}) from {self._origin}.")
            self._next_line_at = time.monotonic() + LINE_S
        elif time.monotonic() > self._next_line_at:
            log.info(f"Fetched {amount} of {self._what}.")
            self._next_line_at = time.monotonic() + LINE_S
        telemetry.update(status=f"fetching {share:.0%}")
        if Download.draw:
            Download.draw((f"fetching {amount}", share))
