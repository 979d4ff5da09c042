"""Messages between a worker and an interpreter of its own: a JSON object, and bytes after it."""

import json
import struct
from typing import IO, Any

_SIZES = struct.Struct("!QQ")


def write(pipe: IO[bytes], message: dict[str, Any], data: bytes = b"") -> None:
    text = json.dumps(message).encode()
    pipe.write(_SIZES.pack(len(text), len(data)) + text)
    pipe.write(data)
    pipe.flush()


def read(pipe: IO[bytes]) -> tuple[dict[str, Any], bytes] | None:
    """None once the other end has gone."""
    if len(head := pipe.read(_SIZES.size)) < _SIZES.size:
        return None
    text, data = map(pipe.read, sizes := _SIZES.unpack(head))
    return (json.loads(text), data) if (len(text), len(data)) == sizes else None
