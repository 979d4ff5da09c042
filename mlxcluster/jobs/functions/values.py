"""JSON values and arrays, to and from bytes. Tuples stay tuples, and keys may be whole numbers.

An array comes out in the framework that it went in with, or as NumPy's where that is missing.
NumPy itself is imported only once there is an array.
"""

import collections
import importlib.util
import json
import sys
from collections.abc import Callable
from typing import Any

from mlxcluster.errors import Misuse

MAX_BYTES = 1 << 29
_SCALARS = (type(None), bool, int, float, str)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_ARRAYS = (("numpy", "ndarray"), ("numpy", "generic"), ("torch", "Tensor"), ("mlx.core", "array"))


class Unsendable(Misuse):
    pass


def is_array(x: object) -> bool:
    kinds = (getattr(sys.modules.get(module), name, ()) for module, name in _ARRAYS)
    return any(isinstance(x, kind) for kind in kinds)


def outline(value: Any, where: str, keep: Callable[[Any], Any]) -> Any:
    """Plain JSON, with `keep(host array)` in each array's place. `where` names it in errors."""

    def visit(x: Any, path: str) -> Any:
        if type(x) in _SCALARS:
            return x
        if type(x) is list or (isinstance(x, tuple) and type(x).__name__ in ("tuple", "Size")):
            items = [
                y if type(y) in _SCALARS else visit(y, f"{path}[{i}]") for i, y in enumerate(x)
            ]
            return items if type(x) is list else {"tuple": items}
        if type(x) in _DICTS:
            for key in (key for key in x if type(key) not in (str, int)):
                raise _refusal(f"A key of {path}", _type_name(key))
            return {"dict": [[key, visit(y, f"{path}[{key!r}]")] for key, y in x.items()]}
        if is_array(x):
            return _outline_array(x, path, keep)
        raise _refusal(path, _type_name(x))

    try:
        return visit(value, where)
    except RecursionError:
        raise Unsendable(f"{where} holds itself, or is nested too deeply to be sent.") from None


def fill_in(plain: Any, fetch: Callable[[Any], Any]) -> Any:
    """The reverse of `outline`."""
    if isinstance(plain, list):
        return [fill_in(x, fetch) if isinstance(x, list | dict) else x for x in plain]
    if not isinstance(plain, dict):
        return plain
    if "tuple" in plain:
        return tuple(fill_in(plain["tuple"], fetch))
    if "dict" in plain:
        return {key: fill_in(x, fetch) for key, x in plain["dict"]}
    from mlxcluster.arrays import attach

    host, kind = fetch(plain["array"]), plain["of"]
    if kind in ("torch", "mlx") and importlib.util.find_spec(kind):
        return attach(kind, "cpu").adopt(host)
    return host[()] if kind == "scalar" else host


def encode(value: Any, where: str) -> bytes:
    parts: list[Any] = []
    size = 0

    def keep(host: Any) -> list[Any]:
        nonlocal size
        parts.append(host.reshape(-1).view("uint8").data)
        size += host.nbytes
        return [host.dtype.name, host.shape, size - host.nbytes]

    text = json.dumps(outline(value, where, keep)).encode()
    if len(text) + size > MAX_BYTES - 8:
        raise Unsendable(f"{where} is over {MAX_BYTES >> 20} MB. Pass the path of a file instead.")
    return b"".join([len(text).to_bytes(8, "big"), text, *parts])


def decode(data: bytes) -> Any:
    start = 8 + int.from_bytes(data[:8], "big")

    def fetch(about: list[Any]) -> Any:
        import math

        import numpy as np

        dtype, shape, offset = about
        return np.frombuffer(data, dtype, math.prod(shape), start + offset).reshape(shape).copy()

    return fill_in(json.loads(data[8:start]), fetch)


def _outline_array(x: Any, path: str, keep: Callable[[Any], Any]) -> dict[str, Any]:
    import numpy as np

    from mlxcluster.arrays import arrays_of

    xp = arrays_of(x)
    if isinstance(x, np.ndarray) and type(x) not in (np.ndarray, np.memmap):
        raise _refusal(path, _type_name(x))  # A masked array would lose its mask.
    try:
        host = xp.to_host(x)
    except (TypeError, RuntimeError):
        host = None
    if host is None or (host.dtype.kind not in "biufc" and host.dtype.name != "bfloat16"):
        raise _refusal(path, f"{_type_name(x)} of {x.dtype}")
    return {"array": keep(host), "of": "scalar" if isinstance(x, np.generic) else xp.name}


def _type_name(x: object) -> str:
    kind = type(x)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _refusal(path: str, kind: str) -> Unsendable:
    return Unsendable(
        f"{path} has the type {kind}, which cannot be sent. Only None, bools, numbers, strings, "
        "arrays of numbers, and lists, tuples and dicts of those can."
    )
