"""The interface to a framework's own collectives: `mx.distributed` or `torch.distributed`.

A communicator is given flat arrays of its framework, whose sizes the ranks have already compared.
All its methods but `abort` run on one thread, under a watchdog.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Protocol

import psutil

from mlxcluster.arrays import Array, Arrays

DTYPES = ("float32", "float16", "bfloat16", "int32", "int64")


class Communicator(Protocol):
    name: str
    xp: Arrays

    def start(self) -> None: ...

    def all_reduce(self, flat: Array, op: str) -> Array:
        """`op` is sum, max or min. `flat` may be overwritten."""

    def broadcast(self, flat: Array, root: int) -> Array: ...

    def all_gather(self, flat: Array) -> list[Array]:
        """Every rank's array, by rank. All are of one length."""

    def abort(self) -> None:
        """From another thread, make a blocked call return. The communicator is not used again."""


class Sockets:
    """The connections that a communicator opened.

    Shutting them down frees its blocked calls. Abandoning a stuck thread instead often aborts the
    process at exit.
    """

    def __init__(self) -> None:
        self._opened: set[tuple[int, object, object]] = set()

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        before = self._connections()
        try:
            yield
        finally:
            self._opened = self._connections() - before

    def shut_down(self) -> None:
        for descriptor, *_ in self._opened & self._connections():
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as sock:
                sock.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def _connections() -> set[tuple[int, object, object]]:
        found = psutil.Process().net_connections("tcp")
        return {(c.fd, c.laddr, c.raddr) for c in found if c.raddr and c.fd >= 0}
