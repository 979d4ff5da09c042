"""Limits on what one connection may hold or take, since uvicorn times only an idle one."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from mlxcluster.serve.http import bodies

HEADERS_TIMEOUT_S = 10.0
SEND_TIMEOUT_S = 30.0
CHECK_EVERY_S = 1.0
# What an address may keep open, beside the requests that the server would take from it.
SPARE_CONNECTIONS = 512
# A body in chunks of one byte is slow to parse, and no other connection is served meanwhile.
READ_BYTES = 1 << 13


class Connections:
    """All of one server's, by the address that they come from. This is uvicorn's `http`."""

    def __init__(self, requests: int) -> None:
        self._most = requests + SPARE_CONNECTIONS
        self._by_address: dict[str, list[Connection]] = defaultdict(list)

    def __call__(self, **for_uvicorn: Any) -> "Connection":
        return Connection(self, **for_uvicorn)

    def add(self, connection: "Connection") -> None:
        """One too many pushes out its address's oldest that is not being answered, or itself."""
        siblings = self._by_address[connection.address]
        siblings.append(connection)
        if len(siblings) > self._most:
            next(other for other in siblings if other.awaits_request).drop()

    def discard(self, connection: "Connection") -> None:
        siblings = self._by_address[connection.address]
        if connection in siblings:
            siblings.remove(connection)
        if not siblings:
            del self._by_address[connection.address]


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """It is dropped once it has waited too long for one thing from its client."""

    def __init__(self, connections: Connections, **for_uvicorn: Any) -> None:
        super().__init__(**for_uvicorn)
        self._all = connections
        self._buffer = memoryview(bytearray(READ_BYTES))
        self._wait: Hashable = None
        self._waiting_since = 0.0

    @property
    def address(self) -> str:
        return self.client[0] if self.client else ""

    @property
    def awaits_request(self) -> bool:
        return self.conn.their_state in (h11.IDLE, h11.SEND_BODY)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check()
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._all.discard(self)
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))

    def drop(self) -> None:
        self._all.discard(self)
        self.transport.abort()

    def _check(self) -> None:
        self._timer = self.loop.call_later(CHECK_EVERY_S, self._check)
        wait, limit_s = self._what_it_waits_for()
        if wait != self._wait:
            self._wait, self._waiting_since = wait, self.loop.time()
        elif wait and self.loop.time() - self._waiting_since >= limit_s:
            self.drop()

    def _what_it_waits_for(self) -> tuple[Hashable, float]:
        """And for how long it will. A request that trickles in stays the same wait throughout."""
        if unsent := self.transport.get_write_buffer_size():
            return ("reading", unsent), SEND_TIMEOUT_S
        if self.conn.their_state is h11.SEND_BODY:
            # A route that wants the body has answered 408 by then. Others leave it to be skipped.
            return ("body", self.cycle), bodies.BODY_TIMEOUT_S + CHECK_EVERY_S
        is_idle = self.timeout_keep_alive_task and not self.conn.trailing_data[0]
        if self.conn.their_state is h11.IDLE and not is_idle:
            return ("headers", self.cycle), HEADERS_TIMEOUT_S
        return None, 0.0
