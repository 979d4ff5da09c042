"""report.html: one self-contained file, with users' text escaped."""

import base64
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from evaluation.intervals import mean
from mlxcluster.cluster.telemetry.turns import turns_of
from mlxcluster.training.application import Record, Summary
from mlxcluster.tui import figures

EXAMPLES = 3


def write_report(
    title: str,
    about: Summary,
    table: Sequence[Sequence[str]],
    metrics: Mapping[str, Sequence[Any]],
    rows: Sequence[Record],
) -> str:
    present = {name: values for name, values in metrics.items() if mean(values) is not None}
    by, values = next(iter(present.items()))
    ranked = sorted(
        (i for i in range(len(rows)) if values[i] is not None), key=lambda i: -values[i]
    )
    count = min(EXAMPLES, math.ceil(len(ranked) / 2))

    def examples(indices: Sequence[int]) -> list[Record]:
        return [
            rows[i] | {"scores": {name: v[i] for name, v in present.items() if v[i] is not None}}
            for i in indices
        ]

    text = Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")
    return jinja2.Template(text, autoescape=True).render(
        title=title,
        about=about,
        table=table,
        histograms={name: _histogram(name, values) for name, values in present.items()},
        by=by,
        turns_of=turns_of,
        groups={
            "Best": examples(ranked[:count]),
            "Worst": examples(ranked[count:][::-1][:count]),
        },
    )


def _histogram(name: str, values: Sequence[Any]) -> str:
    """An SVG in base64. One for each metric, so that a narrow screen stacks and never shrinks them.

    Its title is left to the browser, which has the fonts and the letter order of every script.
    """
    figure, [axes] = figures.grid(1, columns=1, panel_inches=(2.3, 1.6))
    numbers = [float(value) for value in values if value is not None]
    is_share = min(numbers) >= 0 and max(numbers) <= 1 and name != "composite"
    axes.hist(numbers, bins=20, range=(0, 1) if is_share else None, color=figures.BLUE)
    axes.axvline(mean(numbers), color=figures.ORANGE)
    axes.yaxis.get_major_locator().set_params(integer=True, nbins=4)
    return base64.b64encode(figures.render(figure, "svg")).decode()
