"""Which of the served models a request's `model` means."""

import re
from collections.abc import Sequence

from rapidfuzz.distance import OSA

BASE = "base"


def model_named(name: str, names: Sequence[str], base_name: str) -> str | None:
    """Many clients fix the name that they send, so an unknown one means the default model.

    None where that could be the wrong one: among several adapters, or for a near miss of the base.
    """
    if name in names:
        return name
    base = BASE if BASE in names else names[0]
    if name in (BASE, base_name):
        return base
    if not name or len(names) == 1:
        return names[0]
    if names[1:] != [BASE]:
        return None
    to_base = min(_distance(name, BASE), _distance(name, base_name))
    if _distance(name, names[0]) < to_base:
        return names[0]
    is_near = to_base <= 1 + len(name) // 12 or BASE in _words(name)
    return None if is_near else names[0]


def _distance(a: str, b: str) -> int:
    """In typing mistakes, whatever the case, the punctuation and the folder or organization."""
    return OSA.distance("".join(_words(a)), "".join(_words(b)))


def _words(name: str) -> list[str]:
    last = re.split(r"[/\\]", name[-256:].rstrip("/\\"))[-1]
    return re.findall(r"[^\W_]+", last.casefold())
