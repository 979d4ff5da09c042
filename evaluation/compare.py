"""`compare_eval_runs`: whether a candidate beats a baseline by more than chance.

Both answered the same examples, so each example is its own control, and the test is on the
differences. That needs far fewer examples than comparing two means.
"""

import contextlib
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from evaluation.intervals import Paired, holm, paired_test
from evaluation.results import LENGTHS, Results, metrics_of, read_results, show
from evaluation.store import FORMAT
from mlxcluster import disk
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError
from mlxcluster.lm.source import read_json
from mlxcluster.paths import expanded
from mlxcluster.settings import Settings, setting
from mlxcluster.tui import figures

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CompareSettings(Settings):
    """Comparison."""

    baseline_run: str | None = setting(None, "An evaluation's folder.", metavar="DIR")
    candidate_run: str | None = setting(None, "The one that should be better.", metavar="DIR")
    alpha: float = setting(
        0.05, "The chance of a false finding that is accepted.", above=0, at_most=0.5
    )
    two_sided: bool = setting(False, "Test for any difference, not only for a gain.")
    out: str | None = setting(
        None, "Where to save the comparison. By default in the candidate's folder.", metavar="DIR"
    )


def run(settings: CompareSettings, session: Session) -> None:
    if not (settings.baseline_run and settings.candidate_run):
        raise InputError("Pass both --baseline-run DIR and --candidate-run DIR.")
    baseline = read_results(settings.baseline_run, "--baseline-run")
    candidate = read_results(settings.candidate_run, "--candidate-run")
    found = _test_metrics(baseline, candidate, settings)
    tested = [name for name in found if name not in LENGTHS]
    if not tested:
        raise InputError("The two runs share no score. Evaluate with a judge, or with references.")
    adjusted = dict(zip(tested, holm([found[name].p_value for name in tested]), strict=True))
    significant = {name: p_value < settings.alpha for name, p_value in adjusted.items()}
    verdict = _verdict(found, significant, settings)

    default = candidate.folder / f"against__{baseline.folder.resolve().name}"
    out = expanded(settings.out) if settings.out else default
    metrics = {
        name: asdict(found[name]) | {"p_adjusted": adjusted[name], "significant": significant[name]}
        for name in tested
    }
    content = {"format": FORMAT, **settings.to_dict(), "verdict": verdict, "metrics": metrics}
    _save(out, content, _plot({name: found[name] for name in tested}, significant, settings))

    table = []
    for name, pair in found.items():
        form = ".1f" if name in LENGTHS else ".3f"
        p_value = (
            f"{adjusted[name]:.2g}{'*' if significant[name] else ' '}" if name in adjusted else ""
        )
        means = [show(pair.baseline, form), show(pair.candidate, form)]
        table.append(
            [
                name,
                *means,
                show(pair.difference, f"+{form}"),
                show(pair.interval, f"+{form}"),
                p_value,
            ]
        )
    header = [
        "Metric",
        "Baseline",
        "Candidate",
        "Change",
        f"{1 - settings.alpha:.0%} interval",
        "p",
    ]
    session.display.table(header, table)
    counted = f"{len(candidate.rows)}"
    if (fewest := min(pair.pairs for pair in found.values())) < len(candidate.rows):
        counted = f"as few as {fewest} of the {counted}"
        log.warning("Some scores are missing. Run the evaluations again to fill them in.")
    sides = "two-sided" if settings.two_sided else "one-sided"
    test = (
        f"paired over {counted} examples, {sides}; "
        f"p is Holm-corrected, and * is below {settings.alpha:g}"
    )
    session.display.summary({"Test": test, "Verdict": verdict, "Plot": str(out / "comparison.png")})


def _save(out: Path, content: dict[str, Any], figure: Any) -> None:
    """An earlier comparison is replaced."""
    path, is_ours = out / "comparison.json", False
    with contextlib.suppress(InputError):
        is_ours = read_json(path).keys() >= {"format", "baseline_run", "verdict"}
    if not is_ours and disk.has_content(path):
        raise InputError(f"{path} would be overwritten. Move it, or pass a new --out.")
    figures.save(figure, out / "comparison.png", is_ours=is_ours)
    try:
        disk.write_json(path, content, indent=2)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Check --out.") from error


def _test_metrics(
    baseline: Results, candidate: Results, settings: CompareSettings
) -> dict[str, Paired]:
    def example_of(row: dict[str, Any]) -> tuple[str, str]:
        return row["document"].strip(), (row["reference"] or "").strip()

    rows = sorted(baseline.rows, key=example_of), sorted(candidate.rows, key=example_of)
    examples = [list(map(example_of, side)) for side in rows]
    if examples[0] != examples[1]:
        raise InputError(
            f"The runs are on different examples: {baseline.folder} has {len(rows[0])}, "
            f"{candidate.folder} has {len(rows[1])}, and they share "
            f"{len({*examples[0]} & {*examples[1]})}. Evaluate both with the same --data and "
            "--num-examples. Rows that a checkpoint has seen are left out of its evaluation, so "
            "evaluate its base model with --base-model-only, or both on rows that neither saw."
        )
    for key, what in (("judge", "judges or criteria"), ("rewards", "rewards")):
        if baseline.summary.get(key) != candidate.summary.get(key):
            sides = [f"{_name(r.summary.get(key))} in {r.folder}" for r in (baseline, candidate)]
            raise InputError(
                f"The runs have different {what}: {', and '.join(sides)}. Evaluate both alike."
            )

    before, after = map(metrics_of, rows)
    found = {}
    for name in (name for name in before if name in after):
        pairs = [pair for pair in zip(before[name], after[name], strict=True) if None not in pair]
        if pairs:
            old, new = zip(*pairs, strict=True)
            found[name] = paired_test(old, new, two_sided=settings.two_sided, alpha=settings.alpha)
    return found


def _name(scorer: Any) -> str:
    if isinstance(scorer, dict):
        return " as ".join([scorer["model"], *scorer.get("served", ())])
    return str(scorer or "none")


def _verdict(
    found: dict[str, Paired], significant: dict[str, bool], settings: CompareSettings
) -> str:
    main = next(iter(significant))
    change = f"{main} {found[main].difference:+.3f}"
    if significant[main]:
        verdict = (
            f"The candidate is {'better' if found[main].difference > 0 else 'worse'} ({change})."
        )
    elif settings.two_sided:
        verdict = f"No significant difference ({change})."
    elif found[main].difference < 0:
        verdict = f"The candidate is not better ({change}). --two-sided tests whether it is worse."
    else:
        verdict = f"The candidate is not shown to be better ({change}). More examples may tell."
    for word, sign in (("higher", 1), ("lower", -1)):
        if names := [
            n
            for n in significant
            if n != main and significant[n] and found[n].difference * sign > 0
        ]:
            verdict += f" Significantly {word}: {', '.join(names)}."
    return verdict


def _plot(found: dict[str, Paired], significant: dict[str, bool], settings: CompareSettings) -> Any:
    figure, [axes] = figures.grid(1, 1, (7, 1.3 + 0.4 * len(found)))
    for y, (name, pair) in enumerate(found.items()):
        color = figures.GREEN if pair.difference > 0 else figures.ORANGE
        color = color if significant[name] else figures.GREY
        axes.plot(pair.interval or [pair.difference] * 2, [y, y], color=color, linewidth=2)
        axes.plot(pair.difference, y, "o", color=color)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(found)), list(found), parse_math=False)
    axes.set_ylim(len(found) - 0.5, -0.5)
    axes.set_xlabel(
        f"Candidate minus baseline, with {1 - settings.alpha:.0%} interval "
        f"(grey: not shown to {'differ' if settings.two_sided else 'be better'})"
    )
    return figure


COMMAND = Command("Test whether one evaluation's model beats another's.", CompareSettings, run)
