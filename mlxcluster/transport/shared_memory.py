"""A link between two ranks of one Linux machine, whose large payloads skip the kernel.

Over loopback each byte is copied in and out of pages that the kernel zeroes first. Here the
sender copies a chunk into a shared ring and says so with one byte on the socket. The receiver
uses it where it lies, and hands the slot back with a byte on a second socket.
"""

import contextlib
import mmap
import secrets
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mlxcluster.transport import frames
from mlxcluster.transport.frames import CHUNK_BYTES, FrameError, Kind
from mlxcluster.transport.link import JOIN_BYTES, READ, WRITE, Bytes, Link, Steps, Take

FOLDER = Path("/dev/shm")
SLOTS = 4
_PREFIX = "mlxcluster-"


class SharedLink(Link):
    def __init__(
        self, plain: Link, returns: Link, outgoing: mmap.mmap, incoming: mmap.mmap
    ) -> None:
        super().__init__(plain.sock, plain.epoch)
        self._returns = returns
        self._outgoing, self._incoming = memoryview(outgoing), memoryview(incoming)
        self._written = self._read = 0
        self._free = SLOTS
        self._ring_is_full = False
        self._signal = memoryview(bytearray(1))

    def write(self, payload: Bytes, kind: Kind = Kind.DATA) -> Steps[None]:
        if (size := len(payload)) <= JOIN_BYTES:
            return (yield from super().write(payload, kind))
        self.bytes_sent += frames.HEADER_BYTES + size
        yield from self._put(frames.header(kind, self.epoch, size))
        for start in range(0, size, CHUNK_BYTES):
            while not self._has_room():
                yield False
            chunk = memoryview(payload)[start : start + CHUNK_BYTES]
            _slot(self._outgoing, self._written, len(chunk))[:] = chunk
            self._written, self._free = self._written + 1, self._free - 1
            yield from self._put(b"\0")
            yield True

    def blocked_on(self, event: int) -> tuple[socket.socket, int]:
        if event == WRITE and self._ring_is_full:
            return self._returns.sock, READ
        return super().blocked_on(event)

    def close(self) -> None:
        self._returns.close()
        super().close()

    def _get_payload(self, buffer: memoryview) -> Steps[None]:
        def take(start: int, chunk: memoryview) -> None:
            buffer[start : start + len(chunk)] = chunk

        small = len(buffer) <= JOIN_BYTES
        return super()._get_payload(buffer) if small else self._get_chunks(len(buffer), take)

    def _get_chunks(self, size: int, take: Take, room: memoryview | None = None) -> Steps[None]:
        if size <= JOIN_BYTES:
            return (yield from super()._get_chunks(size, take, room))
        for start in range(0, size, CHUNK_BYTES):
            yield from self._get_record(self._signal)
            take(start, _slot(self._incoming, self._read, min(CHUNK_BYTES, size - start)))
            self._read += 1
            with contextlib.suppress(OSError):  # The sender may be done, and gone.
                self._returns.sock.send(b"\0")
            yield True

    def _has_room(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            self._free = self._free or len(self._returns.sock.recv(SLOTS))
            if not self._free:
                raise ConnectionResetError("the connection was closed")
        self._ring_is_full = not self._free
        return not self._ring_is_full


def share(plain: Link, returns: Link, private: Link, timeout_s: float, *, willing: bool) -> Link:
    """Called at both ends. Gives `plain` back unless each can map the other's ring.

    A ring is a file that only this user can open, and that has no name once both have.
    """

    def trade(**mine: object) -> dict[str, object]:
        private.send_object(mine, timeout_s)
        return private.receive_object(frames.MAX_CONTROL_BYTES, timeout_s)

    with _new_ring() if willing else contextlib.nullcontext(("", None)) as (name, outgoing):
        theirs = trade(name=name, mark=outgoing[:16].hex() if outgoing else "")
        incoming = _open_ring(str(theirs.get("name")), str(theirs.get("mark"))) if name else None
        both_can = trade(mapped=incoming is not None).get("mapped")
    if both_can and outgoing and incoming:
        return SharedLink(plain, returns, outgoing, incoming)
    returns.close()
    return plain


@contextlib.contextmanager
def _new_ring() -> Iterator[tuple[str, mmap.mmap | None]]:
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(
                tempfile.NamedTemporaryFile(buffering=0, prefix=_PREFIX, dir=FOLDER)
            )
            # Written out, so that a full /dev/shm is an error now and not a SIGBUS later.
            file.write(secrets.token_bytes(16).ljust(SLOTS * CHUNK_BYTES))
            ring = Path(file.name).name, mmap.mmap(file.fileno(), SLOTS * CHUNK_BYTES)
        except (OSError, ValueError):
            yield "", None
        else:
            yield ring


def _open_ring(name: str, mark: str) -> mmap.mmap | None:
    if name and not (name.startswith(_PREFIX) and name == Path(name).name):
        raise FrameError("named a file that is not a ring")
    try:
        with (FOLDER / name).open("rb") as file:
            ring = mmap.mmap(file.fileno(), SLOTS * CHUNK_BYTES, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return None
    return ring if ring[:16].hex() == mark else None


def _slot(ring: memoryview, count: int, size: int) -> memoryview:
    return ring[(start := count % SLOTS * CHUNK_BYTES) : start + size]
