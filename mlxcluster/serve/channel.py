"""Messages between the ranks that serve: JSON, and perhaps an array."""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any

from mlxcluster.arrays import Array, Arrays
from mlxcluster.collectives import Group, messages
from mlxcluster.errors import Timeout
from mlxcluster.transport.mailbox import Message

POLL_S = 0.2
_TOPIC = "serve"


class Channel:
    def __init__(self, group: Group, xp: Arrays) -> None:
        self._group = group
        self._xp = xp

    def send(self, rank: int, note: Any, array: Array | None = None) -> None:
        enclosed = Message(None, ()) if array is None else messages.write(array)
        self._group.send_message(
            Message([note, enclosed.about], enclosed.parts), [rank], _TOPIC, "serving"
        )

    def receive(self, rank: int, timeout_s: float | None = None) -> tuple[Any, Array | None]:
        """With no `timeout_s`, a rank that stalls counts as lost."""
        (note, about), parts = self._group.recv_message(rank, _TOPIC, timeout_s)
        if about is None:
            return note, None
        sender = self._group.name(rank)
        return note, messages.read(Message(about, parts), lambda _, x: self._xp.adopt(x), sender)


class AsyncChannel:
    """Notes to and from one rank on threads of their own, so that neither the HTTP server nor
    an engine ever waits for that rank."""

    def __init__(
        self,
        channel: Channel,
        rank: int,
        deliver: Callable[[Any], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closed = False
        for work in (
            lambda: channel.send(rank, self._outbox.get(timeout=POLL_S)),
            lambda: deliver(channel.receive(rank, POLL_S)[0]),
        ):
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
