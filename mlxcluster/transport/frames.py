"""The wire format, with no socket in sight.

A frame is a 16-byte header and a payload: raw array bytes or JSON, and never a pickle.

    magic "MX" | version u8 | kind u8 | membership epoch u32 | payload bytes u64   (big-endian)
"""

import enum
import json
import struct
from typing import Any, NamedTuple

VERSION = 1
MAGIC = b"MX"
_LAYOUT = struct.Struct("!2sBBIQ")
HEADER_BYTES = _LAYOUT.size
MAX_CONTROL_BYTES = 1 << 16


class FrameError(Exception):
    """The bytes are not the frame that was due. Messages continue "rank 1 (host) ..."."""


class Kind(enum.IntEnum):
    HELLO = 1
    PROOF = 2
    HEARTBEAT = 3
    GOODBYE = 4
    DATA = 5


class Frame(NamedTuple):
    kind: Kind
    payload: bytes


def header(kind: Kind, epoch: int, payload_bytes: int) -> bytes:
    return _LAYOUT.pack(MAGIC, VERSION, kind, epoch, payload_bytes)


def encode(kind: Kind, epoch: int, payload: bytes = b"") -> bytes:
    return header(kind, epoch, len(payload)) + payload


def parse_header(raw: bytes | bytearray, epoch: int, max_bytes: int) -> tuple[Kind, int]:
    """The kind and payload size, checked before anything is allocated for the payload."""
    magic, version, kind, their_epoch, size = _LAYOUT.unpack(raw)
    if magic != MAGIC:
        raise FrameError("does not speak mlxcluster's protocol")
    if version != VERSION:
        raise FrameError(
            f"speaks protocol version {version} and this node {VERSION}; use one release on both"
        )
    if their_epoch != epoch:
        raise FrameError(f"sent a frame of epoch {their_epoch} during epoch {epoch}")
    if size > max_bytes:
        raise FrameError(f"announced {size} bytes where at most {max_bytes} were due")
    try:
        return Kind(kind), size
    except ValueError:
        raise FrameError(f"sent a frame of unknown kind {kind}") from None


def parse_object(payload: bytes, **fields: type) -> dict[str, Any]:
    """A JSON object that has these fields, of these types."""
    try:
        found = json.loads(payload)
    except (ValueError, RecursionError):
        found = None
    if isinstance(found, dict) and all(isinstance(found.get(k), t) for k, t in fields.items()):
        return found
    raise FrameError("sent a malformed message")


class Decoder:
    """Bytes in, small frames out, however the stream was cut."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        self._pending += data
        frames = []
        while len(self._pending) >= HEADER_BYTES:
            kind, size = parse_header(self._pending[:HEADER_BYTES], self._epoch, MAX_CONTROL_BYTES)
            if len(self._pending) < (end := HEADER_BYTES + size):
                break
            frames.append(Frame(kind, bytes(self._pending[HEADER_BYTES:end])))
            del self._pending[:end]
        return frames
