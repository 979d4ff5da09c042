"""A pytree as a self-describing message, for a receiver that does not know its shapes."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Host
from mlxcluster.collectives.leaves import ITEM_BYTES, Leaves, is_constant, raw
from mlxcluster.errors import Mismatch, Misuse
from mlxcluster.transport.link import Bytes
from mlxcluster.transport.mailbox import Message


def write(value: Any) -> Message:
    """Encode without copying: the message's parts are the arrays' own memory."""
    leaves = {leaf.path: leaf for leaf in Leaves(value, only_arrays=True).all}
    parts: list[Bytes] = []

    def describe(x: Any, path: tuple[str, ...]) -> Any:
        if isinstance(x, Mapping):
            if not all(isinstance(key, str | int) for key in x):
                raise Misuse("A dict can be sent only if its keys are strings or whole numbers.")
            return ["dict", [[key, describe(item, (*path, str(key)))] for key, item in x.items()]]
        if isinstance(x, list | tuple):
            items = [describe(item, (*path, str(i))) for i, item in enumerate(x)]
            return ["list" if isinstance(x, list) else "tuple", items]
        if is_constant(x):
            return ["constant", x]
        leaf = leaves[".".join(path)]
        parts.append(raw(leaf.host()))
        return ["array", [leaf.dtype, leaf.shape]]

    return Message(describe(value, ()), parts)


def read(message: Message, adopt: Callable[[str, Host], Array], sender: str) -> Any:
    """Decode. `adopt` converts the array at a path to the receiver's framework."""

    def build(about: Any, parts: Iterator[Bytes], path: tuple[str, ...]) -> Any:
        kind, content = about
        if kind == "dict":
            return {key: build(item, parts, (*path, str(key))) for key, item in content}
        if kind in ("list", "tuple"):
            items = [build(item, parts, (*path, str(i))) for i, item in enumerate(content)]
            return items if kind == "list" else tuple(items)
        if kind == "constant":
            return content
        (dtype, shape), part = content, next(parts, b"")
        if dtype not in ITEM_BYTES or math.prod(shape) * ITEM_BYTES[dtype] != len(part):
            raise Mismatch(f"{sender} sent {len(part)} bytes as an array of {dtype}{shape}.")
        return adopt(".".join(path), np.frombuffer(part, dtype).reshape(shape))

    return build(message.about, iter(message.parts), ())


def copy(message: Message) -> Message:
    return Message(message.about, [memoryview(bytearray(part)) for part in message.parts])
