"""Both ends of a new connection prove that they hold the job's secret.

Each sends a hello with a fresh nonce, then an HMAC over its role and both hellos. The secret
never travels, a recording is useless against a new nonce, and a proof cannot be reflected.
The side that accepted answers last, so a stranger who connects is given no proof.
"""

import hashlib
import hmac
import json
import secrets
import socket
import time
from dataclasses import asdict, dataclass

from mlxcluster.transport import frames
from mlxcluster.transport.frames import FrameError, Kind


@dataclass(frozen=True)
class Hello:
    rank: int
    host: str
    channel: str


def handshake(
    sock: socket.socket, me: Hello, secret: bytes, *, dialled: bool, epoch: int, timeout_s: float
) -> Hello:
    """Who is at the other end. Raises FrameError or OSError if they cannot prove it."""
    deadline = time.monotonic() + timeout_s

    def receive(expected: Kind) -> bytes:
        raw = _read(sock, frames.HEADER_BYTES, deadline)
        kind, size = frames.parse_header(raw, epoch, frames.MAX_CONTROL_BYTES)
        if kind != expected:
            raise FrameError(f"sent {kind.name} where {expected.name} was due")
        return _read(sock, size, deadline)

    mine = json.dumps({**asdict(me), "nonce": secrets.token_hex(32)}).encode()
    sock.settimeout(timeout_s)
    sock.sendall(frames.encode(Kind.HELLO, epoch, mine))
    theirs = receive(Kind.HELLO)

    my_proof = frames.encode(Kind.PROOF, epoch, _proof(secret, dialled, mine, theirs))
    if dialled:
        sock.sendall(my_proof)
    if not hmac.compare_digest(receive(Kind.PROOF), _proof(secret, not dialled, theirs, mine)):
        raise FrameError("does not hold this job's secret")
    if not dialled:
        sock.sendall(my_proof)
    hello = frames.parse_object(theirs, rank=int, host=str, channel=str)
    return Hello(hello["rank"], hello["host"], hello["channel"])


def _proof(secret: bytes, dialled: bool, own_hello: bytes, other_hello: bytes) -> bytes:
    hellos = hashlib.sha256(own_hello).digest() + hashlib.sha256(other_hello).digest()
    return hmac.digest(secret, (b"dialled" if dialled else b"accepted") + hellos, "sha256")


def _read(sock: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        sock.settimeout(left_s)
        if not (chunk := sock.recv(size - len(data))):
            raise FrameError("hung up during the handshake, as it does when the secrets differ")
        data += chunk
    return data
