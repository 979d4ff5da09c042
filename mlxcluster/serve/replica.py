"""A replica's first rank: it takes orders from any thread, and runs the engine on them."""

import contextlib
import queue
from collections.abc import Callable
from typing import TypeAlias

from mlxcluster.inference.engine import Engine
from mlxcluster.inference.requests import Request, Token
from mlxcluster.serve.channel import POLL_S

# A request, or the id of one to drop.
Order: TypeAlias = Request | int


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox: queue.SimpleQueue[Order | Exception] = queue.SimpleQueue()

    def tell(self, order: Order | Exception) -> None:
        """From any thread. `run` raises the exception."""
        self._inbox.put(order)

    def run(self, emit: Callable[[list[Token]], None], until: Callable[[], bool]) -> None:
        while not until():
            self._read_inbox()
            if tokens := self._engine.step():
                emit(tokens)

    def _read_inbox(self) -> None:
        waits, scheduler = self._engine.is_idle, self._engine.scheduler
        with contextlib.suppress(queue.Empty):
            while True:
                order, waits = self._inbox.get(waits, POLL_S), False
                if isinstance(order, Exception):
                    raise order
                if isinstance(order, int):
                    scheduler.remove(order)
                else:
                    scheduler.add(order)
