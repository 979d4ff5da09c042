"""A worker's messages, numbered and kept until its queue has stored their effect."""

import threading
from collections import deque

from mlxcluster.jobs.wire import Message, Sender

# Past this, a job that prints is blocked until the queue has caught up.
MOST_BYTES = 1 << 25


class Outbox:
    def __init__(self) -> None:
        self._kept: deque[tuple[Message, bytes]] = deque()
        self._sender: Sender | None = None
        self._number = self._bytes = 0
        self._is_closed = False
        self._changed = threading.Condition()

    @property
    def is_full(self) -> bool:
        return self._bytes > MOST_BYTES and not self._is_closed

    def put(self, message: Message, data: bytes = b"") -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (data and self.is_full))
            self._number += 1
            self._bytes += len(data)
            self._kept.append(numbered := (message | {"number": self._number}, data))
            if self._sender:
                self._sender.send(*numbered)

    def acknowledge(self, heard: int) -> None:
        with self._changed:
            while self._kept and self._kept[0][0]["number"] <= heard:
                self._bytes -= len(self._kept.popleft()[1])
            self._changed.notify_all()

    def use(self, sender: Sender | None) -> None:
        with self._changed:
            self._sender = sender
            if sender:
                for numbered in self._kept:
                    sender.send(*numbered)
            self._changed.notify_all()

    def unreported_runs(self) -> set[str]:
        with self._changed:
            return {message["run"] for message, _ in self._kept if message["kind"] == "done"}

    def close(self) -> None:
        """Stop blocking writers."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def drain(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._kept and self._sender), timeout_s)
