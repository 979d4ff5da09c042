"""Pairing: from a short code, or the key of an earlier pairing, to an encrypted link.

The code goes through SPAKE2, so an eavesdropper learns nothing of it, and an attacker gets one
guess per connection. Either way the result is the secret of our usual handshake, which
authenticates both sides. Only then are names and a long-term key exchanged.
"""

import hashlib
import re
import secrets
import socket
import threading
from collections import Counter
from typing import Any, NamedTuple

from spake2 import SPAKE2_A, SPAKE2_B

from mlxcluster.cluster import peers
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.transport import frames
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import Identity, WrongSecret, handshake
from mlxcluster.transport.link import Link

TIMEOUT_S = 10.0
SHORTEST_CODE = 6
GUESSES_PER_ADDRESS, GUESSES_IN_ALL = 5, 20
_CONTEXT = {"idA": b"mlxcluster joiner", "idB": b"mlxcluster starter"}


class NeedsCode(ClusterError):
    """The two machines are not paired, and the right code was not given."""

    exit_code = 2


class WrongCode(NeedsCode):
    pass


class Paired(NamedTuple):
    link: Link
    host: str
    # By a job's file key, which allows nothing but fetching that job's files.
    for_files: bool = False


def new_code() -> str:
    return f"{secrets.randbelow(10**4):04}-{secrets.randbelow(10**4):04}"


def plain_code(code: str) -> bytes:
    """Spaces, dashes and letter case do not count."""
    if len(plain := re.sub(r"[\s-]", "", code).casefold()) < SHORTEST_CODE:
        raise InputError(f"A pairing code has at least {SHORTEST_CODE} letters or digits.")
    return plain.encode(errors="replace")


class Guesses:
    """A limit on wrong codes. A guess counts from its start, so parallel ones gain nothing."""

    def __init__(self) -> None:
        self._by_address: Counter[str] = Counter()
        self._lock = threading.Lock()

    def take(self, address: str) -> bool:
        with self._lock:
            spent = self._by_address
            allowed = spent[address] < GUESSES_PER_ADDRESS and spent.total() < GUESSES_IN_ALL
            spent[address] += allowed
        return allowed

    def give_back(self, address: str) -> None:
        with self._lock:
            self._by_address[address] -= 1


def accept(
    sock: socket.socket, address: str, code: str, guesses: Guesses, file_key: str | None = None
) -> Paired:
    """The listening side. Raises FrameError or OSError unless the caller has the code or a key."""
    link, me = Link(sock, 0), peers.this_node()
    link.send_object({"node": me.node}, TIMEOUT_S)
    offered = _receive(link, keys=list)["keys"]
    known = [me, *peers.known(), *_with_key(file_key)]
    peer = next((peer for peer in known if peer.key_id in offered), None)
    link.send_object({"key": peer.key_id if peer else ""}, TIMEOUT_S)
    if peer:
        secret = bytes.fromhex(peer.key)
    else:
        theirs, pake = _receive(link, pake=str)["pake"], SPAKE2_B(plain_code(code), **_CONTEXT)
        if not guesses.take(address):
            link.send_object({"pake": ""}, TIMEOUT_S)
            raise FrameError("has no guesses left")
        link.send_object({"pake": pake.start().hex()}, TIMEOUT_S)
        secret = _finish(pake, theirs)
    caller = handshake(sock, Identity(0, 2, secret, "pairing", encrypt=True), "", TIMEOUT_S)
    if not peer:
        guesses.give_back(address)
        peers.remember(_receive(caller.link, node=str)["node"], caller.host, _long_term_key(secret))
        caller.link.send_object({"node": me.node}, TIMEOUT_S)
    return Paired(caller.link, caller.host, for_files=bool(peer and peer.key == file_key))


def initiate(sock: socket.socket, code: str | None, file_key: str | None = None) -> Paired:
    """The dialing side. Raises NeedsCode, ClusterError, FrameError or OSError."""
    link, me = Link(sock, 0), peers.this_node()
    node = _receive(link, node=str)["node"]
    known = _with_key(file_key) or [peer for peer in (me, *peers.known()) if peer.node == node]
    mine = {peer.key_id: peer for peer in known}
    link.send_object({"keys": list(mine)[-20:]}, TIMEOUT_S)
    if peer := mine.get(_receive(link, key=str)["key"]):
        secret = bytes.fromhex(peer.key)
    elif code is None:
        raise NeedsCode("The two machines are not paired. Pass the code that it shows as --code.")
    else:
        pake = SPAKE2_A(plain_code(code), **_CONTEXT)
        link.send_object({"pake": pake.start().hex()}, TIMEOUT_S)
        if not (theirs := _receive(link, pake=str)["pake"]):
            raise ClusterError(
                "It has had too many wrong codes. Start the job again for a new one."
            )
        secret = _finish(pake, theirs)
    try:
        caller = handshake(sock, Identity(1, 2, secret, "pairing"), "meet", TIMEOUT_S)
    except WrongSecret:
        if peer:
            raise
        raise WrongCode("That is not the code that it shows.") from None
    if not peer:
        caller.link.send_object({"node": me.node}, TIMEOUT_S)
        peers.remember(_receive(caller.link, node=str)["node"], caller.host, _long_term_key(secret))
    return Paired(caller.link, caller.host)


def _with_key(key: str | None) -> list[peers.Peer]:
    return [peers.Peer("", "", key, 0.0)] if key else []


def _finish(pake: Any, theirs: str) -> bytes:
    try:
        return pake.finish(bytes.fromhex(theirs))
    except Exception:  # The library has no one error for a message that is not a curve point.
        raise FrameError("sent a malformed pairing message") from None


def _long_term_key(secret: bytes) -> str:
    return hashlib.sha256(b"lasting key" + secret).hexdigest()


def _receive(link: Link, **fields: type) -> dict[str, Any]:
    kind, payload = link.receive(1024, TIMEOUT_S)
    return frames.parse_object(payload if kind == frames.Kind.DATA else b"", **fields)
