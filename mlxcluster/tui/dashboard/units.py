"""Numbers in few cells. A value that is missing or is text passes through."""

from collections.abc import Callable
from typing import Any

from mlxcluster.cluster.telemetry.registry import is_finite
from mlxcluster.tui.dashboard.lines import one_line

Form = Callable[[Any], str]


def _of_numbers(form: Callable[[float], str]) -> Form:
    return lambda x: "-" if x is None else form(x) if is_finite(x) else one_line(x)


@_of_numbers
def number(x: float) -> str:
    if isinstance(x, int) and abs(x) < 1e9:
        return str(x)
    if x and not 1e-3 <= abs(x) < 1e5:
        return f"{x:.1e}".replace("e-0", "e-").replace("e+0", "e")
    return f"{x:.{3 if abs(x) < 10 else 2 if abs(x) < 100 else 0}f}"


@_of_numbers
def amount(x: float) -> str:
    """To two or three digits: 9.5k, 120M."""
    for prefix in ("", "k", "M", "G", "T"):  # noqa: B007
        if abs(x) < 999.5:
            break
        x /= 1000
    return f"{x:.{int(0 < abs(x) < 9.95)}f}{prefix}"


@_of_numbers
def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(0, seconds) * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 9.95 else clock(seconds)


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


@_of_numbers
def percent(share: float) -> str:
    return f"{share:.0%}"
