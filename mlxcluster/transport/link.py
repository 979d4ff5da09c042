"""Frames over one non-blocking socket, encrypted or not.

Reading and writing are generators, so that one thread can drive many links at once. Each step
moves at most a chunk, and yields whether it moved anything.
"""

import contextlib
import functools
import hashlib
import json
import selectors
import socket
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeAlias, TypeVar

from mlxcluster import cancel
from mlxcluster.arrays.spares import aligned
from mlxcluster.transport import frames
from mlxcluster.transport.cipher import TAG_BYTES, Cipher
from mlxcluster.transport.frames import (
    CHUNK_BYTES,
    HEADER_BYTES,
    MAX_RECORD_BYTES,
    FrameError,
    Kind,
)

T = TypeVar("T")
Steps: TypeAlias = Generator[bool, None, T]
Bytes: TypeAlias = bytes | memoryview
Take: TypeAlias = Callable[[int, memoryview], None]

READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE
# Up to here, copying a payload behind its header is cheaper than a second system call.
JOIN_BYTES = 1 << 16
# poll has no limit on descriptors and, unlike epoll, nothing to set up. Windows has only select.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Link:
    def __init__(self, sock: socket.socket, epoch: int) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.bytes_sent = 0
        self.epoch = epoch
        # The same at both ends of an encrypted link and on no other, for a signature to cover.
        self.binding = b""
        self._sealer: Cipher | None = None
        self._opener: Cipher | None = None
        self._header = memoryview(bytearray(HEADER_BYTES))

    @property
    def encrypted(self) -> bool:
        return self._sealer is not None

    def encrypt(self, mode: str, sending_key: bytes, receiving_key: bytes) -> None:
        self._sealer, self._opener = Cipher(mode, sending_key), Cipher(mode, receiving_key)
        self.binding = hashlib.sha256(b"".join(sorted([sending_key, receiving_key]))).digest()

    def write(self, payload: Bytes, kind: Kind = Kind.DATA) -> Steps[None]:
        size = len(payload)
        header = frames.header(kind, self.epoch, size)
        self.bytes_sent += HEADER_BYTES + size
        if self._sealer:
            used = self._sealer.seal(header, self._sealed)
            for start in range(0, size or 1, step := frames.record_bytes(size)):
                if chunk := memoryview(payload)[start : start + step]:
                    used += self._sealer.seal(chunk, self._sealed[used:])
                yield from self._put(self._sealed[:used])
                used = 0
                yield True
        elif size <= JOIN_BYTES:
            yield from self._put(header + payload)
        else:
            yield from self._put(header)
            for start in range(0, size, CHUNK_BYTES):
                yield from self._put(memoryview(payload)[start : start + CHUNK_BYTES])
                yield True

    def write_now(self, payload: Bytes) -> Steps[None] | None:
        """Start a small frame at once. Gives the steps that are left, if any are."""
        if self._sealer or len(payload) > JOIN_BYTES:
            return self.write(payload)
        frame = frames.header(Kind.DATA, self.epoch, len(payload)) + payload
        self.bytes_sent += len(frame)
        try:
            sent = self.sock.send(frame)
        except BlockingIOError:
            sent = 0
        return None if sent == len(frame) else self._put(frame[sent:])

    def read_now(self) -> memoryview | None:
        """An unencrypted link's next payload, if it is small and all there, or else None."""
        try:
            waiting = self.sock.recv(JOIN_BYTES, socket.MSG_PEEK)
        except BlockingIOError:
            return None
        if len(waiting) < HEADER_BYTES:
            return None
        _, size = frames.parse_header(waiting[:HEADER_BYTES], self.epoch, 1 << 63)
        if len(waiting) < HEADER_BYTES + size:
            return None
        return memoryview(self.sock.recv(HEADER_BYTES + size))[HEADER_BYTES:]

    def read(self, max_bytes: int) -> Steps[tuple[Kind, memoryview]]:
        """A frame whose size is not known. Memory is touched only as its bytes arrive."""
        yield from self._get_record(self._header)
        kind, size = frames.parse_header(self._header, self.epoch, max_bytes)
        yield from self._get_payload(payload := allocate(size))
        return kind, payload

    def read_into(self, buffer: memoryview) -> Steps[None]:
        yield from self._expect(len(buffer))
        yield from self._get_payload(buffer)

    def read_chunks(self, size: int, take: Take, room: memoryview | None = None) -> Steps[None]:
        """Call `take(offset, chunk)` as each chunk arrives. Its memory is then used again.

        `room` is where the caller will write what it makes of them. Decrypting straight into it
        fetches that memory while the CPU is busy with the cipher anyway.
        """
        yield from self._expect(size)
        yield from self._get_chunks(size, take, room if self._opener else None)

    def blocked_on(self, event: int) -> tuple[socket.socket, int]:
        """What to wait for, after a read or a write has yielded False."""
        return self.sock, event

    def send(self, payload: Bytes, timeout_s: float, kind: Kind = Kind.DATA) -> None:
        self.finish(self.write(payload, kind), WRITE, timeout_s)

    def receive(self, max_bytes: int, timeout_s: float) -> tuple[Kind, memoryview]:
        return self.finish(self.read(max_bytes), READ, timeout_s)

    def send_object(self, value: Mapping[str, Any], timeout_s: float) -> None:
        self.send(json.dumps(value).encode(), timeout_s)

    def receive_object(self, max_bytes: int, timeout_s: float) -> dict[str, Any]:
        return frames.parse_object(self.receive(max_bytes, timeout_s)[1])

    def finish(self, steps: Steps[T], event: int, timeout_s: float | None) -> T:
        """Drive one transfer to its end. Without a timeout, closing the link ends the wait."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while True:
            try:
                if next(steps):
                    continue
            except StopIteration as end:
                return end.value
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError("timed out")
            cancel.check()
            wait_for(dict([self.blocked_on(event)]), 1.0 if deadline is None else 0.05)

    def stop_writing(self) -> None:
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.sock.shutdown(socket.SHUT_RDWR)  # Wakes a thread that waits on it.
        self.sock.close()

    @functools.cached_property
    def _sealed(self) -> memoryview:
        return allocate(HEADER_BYTES + MAX_RECORD_BYTES + 2 * TAG_BYTES)

    @functools.cached_property
    def _unopened(self) -> memoryview:
        return allocate(MAX_RECORD_BYTES + TAG_BYTES)

    @functools.cached_property
    def _chunk(self) -> memoryview:
        return allocate(MAX_RECORD_BYTES)

    def _chunk_bytes(self, payload_bytes: int) -> int:
        return frames.record_bytes(payload_bytes) if self._opener else CHUNK_BYTES

    def _expect(self, size: int) -> Steps[None]:
        yield from self._get_record(self._header)
        kind, found = frames.parse_header(self._header, self.epoch, size)
        if kind != Kind.DATA or found != size:
            raise FrameError(f"sent {found} bytes of {kind.name} where {size} of DATA were due")

    def _get_payload(self, buffer: memoryview) -> Steps[None]:
        for start in range(0, len(buffer), step := self._chunk_bytes(len(buffer))):
            if start:
                yield True
            yield from self._get_record(buffer[start : start + step])

    def _get_chunks(self, size: int, take: Take, room: memoryview | None) -> Steps[None]:
        for start in range(0, size, step := self._chunk_bytes(size)):
            chunk = room[start : start + step] if room else self._chunk[: min(step, size - start)]
            yield from self._get_record(chunk)
            take(start, chunk)
            yield True

    def _put(self, data: Bytes) -> Steps[None]:
        while True:
            try:
                sent = self.sock.send(data)
            except BlockingIOError:
                sent = 0
            if sent == len(data):
                return
            data = memoryview(data)[sent:]
            yield sent > 0

    def _get_record(self, into: memoryview) -> Steps[None]:
        record = unfilled = self._unopened[: len(into) + TAG_BYTES] if self._opener else into
        while True:
            try:
                count = self.sock.recv_into(unfilled)
            except BlockingIOError:
                yield False
                continue
            if count == len(unfilled):
                break
            if not count:
                raise ConnectionResetError("the connection was closed")
            unfilled = unfilled[count:]
            yield True
        if self._opener:
            self._opener.open(record, into)


def allocate(size: int) -> memoryview:
    return memoryview(bytearray(size)) if size <= JOIN_BYTES else aligned(size).data


def wait_for(events: Mapping[socket.socket, int], timeout_s: float) -> bool:
    """Whether any of the sockets became ready."""
    with _Selector() as selector:
        try:
            for sock, mask in events.items():
                selector.register(sock, mask)
        except ValueError:
            raise ConnectionResetError("the connection was closed") from None
        return bool(selector.select(timeout_s))
