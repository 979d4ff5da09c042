"""Telling clients apart. Each has a cache, sessions and a share of the server of its own."""

import hashlib
import json
from typing import NamedTuple

from fastapi import Request

from mlxcluster.transport.interfaces import is_loopback


class Client(NamedTuple):
    """The two differ on a server without keys, where a made-up one must buy no further share."""

    id: str  # Whose share of the batch and the queue a request takes.
    scope: str  # Whose cached prefixes and sessions it may use.


def key_of(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")


def client_of(request: Request, *, key_is_checked: bool) -> Client:
    """The same for requests with one key from one address.

    A proxy on this machine may say whom it calls for. That only divides its own address further,
    so nobody can pass for a client at another.
    """
    address = request.client.host if request.client else ""
    forwarded = ",".join(request.headers.getlist("x-forwarded-for"))
    place = [address, forwarded.rpartition(",")[2].strip() if is_loopback(address) else ""]
    scope = _digest([key_of(request), *place])
    return Client(scope if key_is_checked else _digest(place), scope)


def _digest(parts: list[str]) -> str:
    """Jobs carry it to other ranks, which need no keys."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
