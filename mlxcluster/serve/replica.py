"""A replica's first rank: it takes orders from any thread, and runs the engine on them."""

import contextlib
import queue
from collections.abc import Callable
from typing import TypeAlias

from mlxcluster.inference.engine import Engine
from mlxcluster.inference.requests import Request, Token
from mlxcluster.serve.adapters import Adapters
from mlxcluster.serve.channel import POLL_S

# A request, the id of one to drop, or the adapters to hold from now on.
Order: TypeAlias = Request | int | Adapters


class EngineLoop:
    def __init__(self, engine: Engine, hold: Callable[[Adapters], None]) -> None:
        self._engine, self._hold = engine, hold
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
                elif isinstance(order, dict):
                    self._hold(order)
                else:
                    scheduler.add(order)
