"""Both ends of a new connection prove that they hold the job's secret, and agree on keys.

Each sends a hello with a fresh X25519 key, then an HMAC over its role and both hellos. The
secret never travels, a recording is useless against a new key, and a proof cannot be reflected.
The side that accepted answers last, so a stranger who connects is given no proof. Traffic keys
come from the key exchange and the secret together: a secret that leaks later opens no recording.
The hellos also settle the cipher, so the proofs cover that choice.
"""

import hashlib
import hmac
import ipaddress
import json
import socket
import time
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from mlxcluster.transport import cipher, frames
from mlxcluster.transport.cipher import KEY_BYTES
from mlxcluster.transport.frames import FrameError, Kind, Refusal
from mlxcluster.transport.link import Link

MAX_HELLO_BYTES = 1024
# These carry little, so they are encrypted whatever the setting.
_ALWAYS_ENCRYPTED = ("control", "meet")


class WrongSecret(Refusal):
    def __init__(self) -> None:
        super().__init__("holds another secret than this rank")


@dataclass(frozen=True)
class Identity:
    """A rank's place in a job, and the secret that proves it."""

    rank: int
    size: int
    secret: bytes
    # Tells apart jobs that share a secret.
    job: str = ""
    epoch: int = 0
    # None is for links that leave the machine. A link is encrypted if either end wants that.
    encrypt: bool | None = None


@dataclass(frozen=True)
class Caller:
    """The authenticated other end of a link."""

    rank: int
    host: str
    channel: str
    link: Link


def handshake(sock: socket.socket, me: Identity, channel: str, timeout_s: float) -> Caller:
    """Only the side that dials names the channel. On FrameError or OSError, `sock` is closed."""
    link = Link(sock, me.epoch)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return _shake(link, me, channel, time.monotonic() + timeout_s)
    except BaseException:
        sock.close()
        raise


def plain_address(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Without the IPv6 wrapping that a dual-stack socket puts around IPv4."""
    found = ipaddress.ip_address(address)
    return getattr(found, "ipv4_mapped", None) or found


def _shake(link: Link, me: Identity, channel: str, deadline: float) -> Caller:
    def send(kind: Kind, payload: bytes = b"") -> None:
        link.send(payload, deadline - time.monotonic(), kind)

    def receive(expected: Kind) -> bytes:
        kind, payload = link.receive(MAX_HELLO_BYTES, deadline - time.monotonic())
        if kind == Kind.GOODBYE and expected == Kind.PROOF:
            raise WrongSecret
        if kind != expected:
            raise FrameError(f"sent {kind.name} where {expected.name} was due")
        return bytes(payload)

    dialled, private = bool(channel), X25519PrivateKey.generate()
    leaves_host = not plain_address(link.sock.getpeername()[0]).is_loopback
    encrypt = channel in _ALWAYS_ENCRYPTED or (leaves_host if me.encrypt is None else me.encrypt)
    key = private.public_key().public_bytes_raw().hex()
    about = {"rank": me.rank, "host": socket.gethostname(), "job": me.job, "channel": channel}
    speeds = cipher.speeds()
    mine = json.dumps({**about, "encrypt": encrypt, "key": key, **speeds}).encode()
    send(Kind.HELLO, mine)
    theirs = receive(Kind.HELLO)
    fields = {"rank": int, "host": str, "job": str, "channel": str, "encrypt": bool, "key": str}
    hello = frames.parse_object(theirs, **fields, **dict.fromkeys(cipher.MODES, int))
    if hello["job"] != me.job:
        raise FrameError("belongs to another job")

    hellos = b"".join(hashlib.sha256(h).digest() for h in (mine, theirs)[:: 1 if dialled else -1])
    roles = (b"dialled", b"accepted")[:: 1 if dialled else -1]
    my_proof, their_proof = (hmac.digest(me.secret, role + hellos, "sha256") for role in roles)
    if dialled:
        send(Kind.PROOF, my_proof)
    if not hmac.compare_digest(receive(Kind.PROOF), their_proof):
        send(Kind.GOODBYE)
        raise WrongSecret
    if not dialled:
        send(Kind.PROOF, my_proof)

    if encrypt or hello["encrypt"]:
        try:
            shared = private.exchange(
                X25519PublicKey.from_public_bytes(bytes.fromhex(hello["key"]))
            )
        except ValueError:
            raise FrameError("sent a malformed key") from None
        keys = (HKDF(SHA256(), KEY_BYTES, me.secret, r + hellos).derive(shared) for r in roles)
        link.encrypt(cipher.fastest(speeds, hello), *keys)
    link.bytes_sent = 0
    return Caller(hello["rank"], hello["host"], channel or hello["channel"], link)
