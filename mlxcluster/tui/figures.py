"""Plots in one style. matplotlib is imported on use, and needs no display."""

import contextlib
import io
import math
import warnings
from pathlib import Path
from typing import Any

from mlxcluster import disk
from mlxcluster.errors import InputError

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"
FORMATS = ("png", "svg", "pdf")
# Each of those formats stores it as plain text.
_CREATOR = "Drawn by mlxcluster"


def grid(count: int, columns: int, panel_inches: tuple[float, float]) -> tuple[Any, list[Any]]:
    """A figure and `count` panels on it."""
    from matplotlib.figure import Figure

    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure((columns * panel_inches[0], rows * panel_inches[1]), 130, layout="constrained")
    panels = [figure.add_subplot(rows, columns, number + 1) for number in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=9)
    return figure, panels


def render(figure: Any, kind: str) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(image, format=kind, metadata={"Creator": _CREATOR})
    return image.getvalue()


def may_replace(path: Path) -> bool:
    """Whether it is absent, or a plot of ours."""
    if not disk.has_content(path):
        return True
    with contextlib.suppress(OSError):
        return not path.is_symlink() and _CREATOR.encode() in path.read_bytes()
    return False


def save(figure: Any, path: Path, *, is_ours: bool = False) -> None:
    if (kind := path.suffix[1:].lower()) not in FORMATS:
        raise InputError(f"--out {path} must end in .png, .svg or .pdf.")
    if not (is_ours or may_replace(path)):
        raise InputError(f"{path} would be overwritten. Move it, or pass a new --out.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(path) as draft:
            draft.write_bytes(render(figure, kind))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check --out.") from error
