"""The wire format, with no socket in sight.

A frame is a 16-byte header and a payload: raw array bytes or JSON, and never a pickle.

    magic "MX" | version u8 | kind u8 | membership epoch u32 | payload bytes u64   (big-endian)

On an encrypted connection the header is one sealed record, and the payload is one for each
`record_bytes`.
"""

import enum
import json
import struct
from typing import Any

VERSION = 2
MAGIC = b"MX"
_LAYOUT = struct.Struct("!2sBBIQ")
HEADER_BYTES = _LAYOUT.size
MAX_CONTROL_BYTES = 1 << 16
# Small enough to stay in the CPU's cache between the socket, the cipher and the sum.
CHUNK_BYTES = 1 << 18
MAX_RECORD_BYTES = 4 * CHUNK_BYTES


class FrameError(Exception):
    """The bytes are not the frame that was due. Messages continue "rank 1 (host) ..."."""


class Refusal(FrameError):
    """The other end belongs to this job, but trying again would not help."""


class Kind(enum.IntEnum):
    HELLO = 1
    PROOF = 2
    HEARTBEAT = 3
    GOODBYE = 4
    DATA = 5


_KINDS = {kind.value: kind for kind in Kind}


def record_bytes(payload_bytes: int) -> int:
    """The size of an encrypted record. Large ones cost less, but overlap worse with sending."""
    return min(CHUNK_BYTES * max(payload_bytes >> 20, 1), MAX_RECORD_BYTES)


def header(kind: Kind, epoch: int, payload_bytes: int) -> bytes:
    return _LAYOUT.pack(MAGIC, VERSION, kind, epoch, payload_bytes)


def parse_header(raw: bytes | memoryview, epoch: int, max_bytes: int) -> tuple[Kind, int]:
    """The kind and payload size, checked before anything is allocated for the payload."""
    magic, version, kind, their_epoch, size = _LAYOUT.unpack(raw)
    if magic != MAGIC:
        raise FrameError("does not speak mlxcluster's protocol")
    if version != VERSION:
        raise Refusal(
            f"speaks protocol version {version} and this node {VERSION}; use one release on both"
        )
    if their_epoch != epoch:
        raise FrameError(f"sent a frame of epoch {their_epoch} during epoch {epoch}")
    if size > max_bytes:
        raise FrameError(f"announced {size} bytes where at most {max_bytes} were due")
    if kind not in _KINDS:
        raise FrameError(f"sent a frame of unknown kind {kind}")
    return _KINDS[kind], size


def parse_object(payload: bytes | memoryview, /, **fields: type) -> dict[str, Any]:
    """A JSON object that has these fields, of these types."""
    try:
        found = json.loads(bytes(payload))
    except (ValueError, RecursionError):
        found = None
    if isinstance(found, dict) and all(isinstance(found.get(k), t) for k, t in fields.items()):
        return found
    raise FrameError("sent a malformed message")
