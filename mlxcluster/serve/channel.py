"""Requests and tokens between the server and a replica on another rank, as JSON.

A note that is a dict may hold arrays too.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from mlxcluster.collectives import Group, messages
from mlxcluster.errors import Timeout
from mlxcluster.transport.mailbox import Message

POLL_S = 0.2
_TOPIC = "serve"


class AsyncChannel:
    """Sends and receives on its own threads, so the HTTP server and the engine never block."""

    def __init__(
        self,
        group: Group,
        rank: int,
        deliver: Callable[[Any], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closed = False

        def send_next() -> None:
            note = self._outbox.get(timeout=POLL_S)
            message = messages.write(note) if isinstance(note, dict) else Message(note, ())
            message = message._replace(about=[isinstance(note, dict), message.about])
            group.send_message(message, [rank], _TOPIC, "serving")

        def receive_next() -> None:
            (has_arrays, note), parts = group.recv_message(rank, _TOPIC, POLL_S)
            if has_arrays:
                note = messages.read(Message(note, parts), lambda _, x: x, group.name(rank))
            deliver(note)

        for work in (send_next, receive_next):
            threading.Thread(target=self._repeat, args=(work, fail), daemon=True).start()

    def send(self, note: Any) -> None:
        self._outbox.put(note)

    def close(self) -> None:
        self._closed = True

    def _repeat(self, work: Callable[[], None], fail: Callable[[Exception], None]) -> None:
        try:
            while not self._closed:
                with contextlib.suppress(queue.Empty, Timeout):
                    work()
        except Exception as error:
            fail(error)
