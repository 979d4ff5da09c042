"""Messages between a queue and its clients or workers: a JSON object, and optional bytes."""

import contextlib
import io
import queue
import threading
from collections.abc import Mapping
from typing import Any, TypeAlias

from mlxcluster.cluster.shipping.transfer import MAX_MESSAGE_BYTES, PIECE_BYTES
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import Link

Message: TypeAlias = dict[str, Any]

MAX_DATA_BYTES = 1 << 29
BEAT_S, SILENCE_S = 2.0, 30.0
# The other end may have to copy and hash large files before it answers.
ANSWER_S = 600.0
LOST = (OSError, FrameError)


def send(link: Link, message: Mapping[str, Any], data: bytes = b"") -> None:
    """Sends in pieces, so that a slow link does not time out as a dead one would."""
    link.send_object({**message, "bytes": len(data)}, SILENCE_S)
    for start in range(0, len(data), PIECE_BYTES):
        link.send(memoryview(data)[start : start + PIECE_BYTES], SILENCE_S)


def receive(link: Link, timeout_s: float = SILENCE_S) -> tuple[Message, bytes]:
    message = link.receive_object(MAX_MESSAGE_BYTES, timeout_s)
    if not isinstance(size := message.pop("bytes", 0), int) or size > MAX_DATA_BYTES:
        raise FrameError("sent more than a message may hold")
    pieces = (link.receive(PIECE_BYTES, SILENCE_S)[1] for _ in range(0, size, PIECE_BYTES))
    return message, b"".join(pieces)


def split(data: bytes, sizes: list[int]) -> list[bytes]:
    return list(map(io.BytesIO(data).read, sizes))


class Sender:
    """Writes to a link from a thread of its own, with a heartbeat when there is nothing to say."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._unsent: queue.SimpleQueue[tuple[Message, bytes]] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="sender", daemon=True).start()

    def send(self, message: Message, data: bytes = b"") -> None:
        self._unsent.put((message, data))

    def close(self) -> None:
        self._link.close()

    def _write(self) -> None:
        with contextlib.suppress(*LOST), contextlib.closing(self._link):
            while True:
                try:
                    send(self._link, *self._unsent.get(timeout=BEAT_S))
                except queue.Empty:
                    send(self._link, {"kind": "beat"})
