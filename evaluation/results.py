"""Writing an evaluation's results, and reading them back."""

import json
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluation.episodes import COUNTS
from evaluation.intervals import interval, mean
from evaluation.report import write_report
from evaluation.rewards import Completion
from evaluation.store import FORMAT, REPORT, ROLLOUTS, SUMMARY, Store
from evaluation.words import count_words
from mlxcluster.command import Session
from mlxcluster.data import Example
from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.source import read_json
from mlxcluster.paths import expanded
from mlxcluster.training.application import Record, Summary

# These describe a completion. More of them is neither better nor worse.
LENGTHS = ("tokens", "words", *COUNTS)


def document_of(example: Example) -> str:
    prompt = example.prompt
    if isinstance(prompt, str):
        return prompt
    return "\n\n".join(m["content"] for m in prompt if m["role"] != "system")


def new_row(idx: int, example: Example, completion: Completion, scores: Record) -> Record:
    """A summary that was given as text has no tokens."""
    lengths = {"tokens": len(completion.tokens)} if completion.tokens else {}
    return {
        "idx": idx,
        "document": document_of(example),
        "reference": example.reference,
        "generated": completion.text.strip(),
        "truncated": completion.truncated,
        "scores": scores | lengths | {"words": count_words(completion.text)},
    }


def metrics_of(rows: Sequence[Record]) -> dict[str, list[Any]]:
    """Each metric's value by row. The first is the one that decides a comparison."""
    by_row = [
        (
            {"composite": row["geval_composite"], **row["geval_scores"]}
            if row.get("geval_scores")
            else {}
        )
        | row["scores"]
        for row in rows
    ]
    names = dict.fromkeys(name for row in by_row for name in row)
    return {name: [row.get(name) for row in by_row] for name in names}


def finish(
    session: Session,
    store: Store,
    rows: Sequence[Record],
    facts: Record,
    about: Summary,
    closing: Summary,
    began: float,
) -> None:
    """Save and show the results. `facts` join summary.json, and `closing` follows the table."""
    metrics = metrics_of(rows)
    means = {name: mean(values) for name, values in metrics.items()}
    intervals = {name: interval(values) for name, values in metrics.items()}
    counts = {name: sum(v is not None for v in values) for name, values in metrics.items()}
    summary = {
        "format": FORMAT,
        "run_tag": store.folder.resolve().name,
        "num_examples": len(rows),
        "about": about,
        "means": means,
        "counts": counts,
        "truncated": sum(row["truncated"] for row in rows),
        **facts,
        "confidence_intervals": intervals | facts.get("confidence_intervals", {}),
        "wall_clock_seconds": round(time.monotonic() - began, 2),
    }
    header = ["Metric", "Mean", "95% interval", "Rows"]
    table = [
        [name, show(means[name]), show(intervals[name]), str(counts[name])] for name in metrics
    ]
    if summary["truncated"]:
        closing = {"Cut off": f"{summary['truncated']} completions hit --max-tokens"} | closing
    store.write(ROLLOUTS, json.dumps(rows, indent=2))
    store.write(
        REPORT, write_report(summary["run_tag"], about | closing, [header, *table], metrics, rows)
    )
    store.write(SUMMARY, json.dumps(summary, indent=2))

    session.display.table(header, table)
    compare = (
        f"compare_eval_runs --baseline-run OTHER --candidate-run {shlex.quote(str(store.folder))}"
    )
    session.display.summary(closing | {"Report": str(store.folder / REPORT), "Next": compare})


def show(value: float | Sequence[float] | None, form: str = ".3f") -> str:
    if isinstance(value, Sequence):
        return f"{value[0]:{form}} to {value[1]:{form}}"
    return "-" if value is None else f"{value:{form}}"


@dataclass(frozen=True)
class Results:
    folder: Path
    summary: Mapping[str, Any]
    rows: list[Record]


def read_results(name: str, flag: str) -> Results:
    folder = expanded(name)
    folder = folder.parent if folder.is_file() else folder
    if not (folder / SUMMARY).is_file():
        raise InputError(f"{flag} {name} holds no {SUMMARY}. Pass a finished evaluation's folder.")
    summary = read_json(folder / SUMMARY)
    if summary.get("format") != FORMAT:
        raise InputError(
            f"{folder / SUMMARY} has format {summary.get('format')}, not {FORMAT}. Upgrade "
            "mlxcluster, or evaluate again with this release."
        )
    try:
        rows = json.loads((folder / ROLLOUTS).read_bytes())
        if not all(row.keys() >= {"document", "reference", "scores"} for row in rows):
            raise ValueError("a row lacks its document or scores")
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise InputError(f"Cannot read {folder / ROLLOUTS}: {first_line(error)}.") from error
    return Results(folder, summary, rows)
