"""`mlxcluster plot`: the curves of one run, or of several over each other."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlxcluster import disk
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.paths import expanded
from mlxcluster.settings import Settings, setting
from mlxcluster.training.application import Record
from mlxcluster.training.run_folder import METRICS, RunFolder
from mlxcluster.tui import figures

USUAL = (
    "reward",
    "completion_tokens",
    "loss",
    "accuracy",
    "margin",
    "kl",
    "grad_norm",
    "step_seconds",
)


@dataclass(frozen=True, kw_only=True)
class PlotSettings(Settings):
    """Plot."""

    run: tuple[str, ...] = setting((), "A run folder.", metavar="RUN", positional=True)
    metric: tuple[str, ...] = setting(
        (),
        "A key of metrics.jsonl. Repeat it for several. By default the usual ones.",
        metavar="NAME",
    )
    out: str | None = setting(
        None,
        "A PNG, SVG or PDF file. By default curves.png, in a lone run's folder.",
        metavar="FILE",
    )


def run(settings: PlotSettings, session: Session) -> None:
    if not settings.run:
        raise InputError("Name a run folder: mlxcluster plot RUN...")
    folders = [_folder(name) for name in settings.run]
    runs = {str(folder.path): list(folder.read(METRICS)) for folder in folders}
    known = {
        key for lines in runs.values() for line in lines for key in line if _is_number(line[key])
    }
    for name in settings.metric:
        if name not in known:
            raise InputError(f"No run has the --metric {name}.{did_you_mean(name, known)}")
    metrics = settings.metric or [name for name in USUAL if {name, f"val_{name}"} & known]
    if not metrics:
        raise InputError(f"{folders[0].path / METRICS} has no step yet.")
    default = (folders[0].path if len(folders) == 1 else Path()) / "curves.png"
    if settings.out:
        out = expanded(settings.out)
    else:
        out = next(filter(figures.may_replace, disk.numbered(default)))
    figures.save(draw(runs, list(metrics)), out)
    session.display.summary({"Saved": str(out)})


def draw(runs: dict[str, list[Record]], metrics: list[str]) -> Any:
    """Training values are faint under their running mean. Held-out ones are dots."""
    figure, panels = figures.grid(len(metrics), columns=3, panel_inches=(4, 3))
    for axes, metric in zip(panels, metrics, strict=True):
        for number, lines in enumerate(runs.values()):
            color, (steps, values) = f"C{number}", _series(lines, metric)
            window = max(1, len(values) // 10)
            smooth = [np.mean(values[max(0, i - window + 1) : i + 1]) for i in range(len(values))]
            axes.plot(steps, values, color=color, alpha=0.25, linewidth=1)
            axes.plot(steps, smooth, color=color, marker="." if len(steps) == 1 else None)
            axes.plot(*_series(lines, f"val_{metric}"), "o", color=color, markeredgecolor="black")
        axes.set_title(metric, parse_math=False)
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True)
    keys = [panels[0].plot([], [], color=f"C{number}")[0] for number in range(len(runs))]
    keys += panels[0].plot([], [], "o", color="white", markeredgecolor="black")
    labels = [*(name.replace("$", r"\$") for name in runs), "held out"]
    figure.legend(keys, labels, loc="outside lower center", ncols=min(len(keys), 3), frameon=False)
    return figure


def _folder(name: str) -> RunFolder:
    path = expanded(name)
    for folder in (path, path.parent) if path.exists() else ():
        if (folder / METRICS).is_file():
            return RunFolder(folder)
    raise InputError(f"{name} holds no {METRICS}. Pass a run folder.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _series(lines: list[Record], key: str) -> tuple[list[int], list[float]]:
    kept = [line for line in lines if _is_number(line.get(key))]
    return [line["step"] for line in kept], [line[key] for line in kept]


COMMAND = Command("Draw the curves of one or more runs.", PlotSettings, run)
