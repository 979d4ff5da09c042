"""Plots in one style. matplotlib is imported on use, and needs no display."""

import io
import math
import warnings
from pathlib import Path
from typing import Any

from mlxcluster.errors import InputError

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"
FORMATS = ("png", "svg", "pdf")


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
        figure.savefig(image, format=kind)
    return image.getvalue()


def save(figure: Any, path: Path) -> None:
    if (kind := path.suffix[1:].lower()) not in FORMATS:
        raise InputError(f"--out {path} must end in .png, .svg or .pdf.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(render(figure, kind))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check --out.") from error
