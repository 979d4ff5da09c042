"""Sizes and durations, as people type and read them."""

import math
import re

from mlxcluster.errors import InputError

# Powers of two, as memory is sold: a 16 GB machine has 16 of these.
_BYTES = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"(\d{1,15}(?:\.\d*)?|\.\d+)"
_TIME_UNIT = r"(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?|rs?)?|d(?:ays?)?|w(?:eeks?)?)"


def parse_size(text: str, where: str) -> int:
    """A bare number is gigabytes."""
    if found := re.fullmatch(rf"{_NUMBER} *(b|[kmgt](?:i?b|i)?)?", text.strip().lower()):
        return round(float(found[1]) * _BYTES[(found[2] or "g")[0]])
    raise InputError(f"{where} must be a size such as 512MB or 8GB, not {text!r}.")


def parse_limit(text: str | None, where: str) -> float:
    """A size above 0, or no limit."""
    if text is None:
        return math.inf
    if limit := parse_size(text, where):
        return limit
    raise InputError(f"{where} must be above 0, not {text!r}.")


def parse_duration(text: str, where: str) -> float:
    """A bare number is seconds."""
    is_bare = re.fullmatch(_NUMBER, text.strip())
    if (seconds := float(text) if is_bare else seconds_in(text)) is None:
        raise InputError(f"{where} must be a time such as 90s, 30m, 2h or 1d, not {text!r}.")
    return seconds


def seconds_in(text: str) -> float | None:
    """Of a time whose every number has a unit, such as 1h30m."""
    plain, part = text.strip().lower(), rf"{_NUMBER} *{_TIME_UNIT} *"
    if not re.fullmatch(f"(?:{part})+", plain):
        return None
    return sum(float(number) * _SECONDS[unit[0]] for number, unit in re.findall(part, plain))


def size(count: float) -> str:
    unit = next((unit for unit in "tgmk" if count >= _BYTES[unit]), "")
    amount = f"{count / _BYTES[unit or 'b']:.1f}".removesuffix(".0")
    return f"{amount} {unit.upper()}B"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{max(0.0, seconds):.1f} s".replace(".0", "")
    for limit, each, name in ((120, 1, "s"), (7200, 60, "min"), (172800, 3600, "h")):
        if seconds < limit:
            return f"{seconds / each:.0f} {name}"
    return f"{seconds / 86400:.0f} days"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
