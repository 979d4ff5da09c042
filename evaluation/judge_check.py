"""`mlxcluster eval judge-check`: how well a judge agrees with SummEval's experts.

As in the G-Eval paper, the figure is Spearman's correlation between the judge's and the
experts' scores over one article's summaries, averaged over the articles.
"""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from evaluation.geval import CRITERIA
from evaluation.intervals import interval, mean
from evaluation.judges.panel import Panel
from evaluation.judges.settings import JudgeSettings
from evaluation.results import show
from evaluation.store import FORMAT, SUMMARY, key_of, open_store
from evaluation.subject import ResultSettings
from mlxcluster.command import Command, Session
from mlxcluster.data.locate import locate
from mlxcluster.data.rows import Row, text_of
from mlxcluster.data.source import SourceSettings
from mlxcluster.data.tables import read_table
from mlxcluster.errors import InputError
from mlxcluster.settings import setting

# SummEval's relevance asks for the important content and penalizes redundancy.
NEAREST_RATING = {
    "Faithfulness": "consistency",
    "Coverage": "relevance",
    "Conciseness": "relevance",
    "Clarity": "coherence",
}
GPT4_IN_THE_PAPER = 0.514

Article = tuple[str, list[tuple[str, dict[str, float]]]]  # Its text, and its rated summaries.


@dataclass(frozen=True, kw_only=True)
class JudgeCheckSettings(JudgeSettings, ResultSettings):
    """Ratings."""

    data: str | None = setting(
        None,
        "Articles with rated summaries: rows of source and summaries, each of which has "
        "summary, consistency, relevance and coherence.",
        metavar="SOURCE",
    )
    num_examples: int = setting(-1, "How many articles, from the first; -1 for all.", at_least=-1)


def run(settings: JudgeCheckSettings, session: Session) -> None:
    began = time.monotonic()
    if session.group.rank == 0:  # Only rank 0 calls a server.
        settings.check_reachable()
    articles = _read(settings)
    pairs = [(source, text) for source, summaries in articles for text, _ in summaries]
    panel = Panel(settings, CRITERIA, settings)
    identity = {
        "command": "judge-check",
        "judge": panel.identity,
        "set of summaries": key_of(pairs),
    }

    with open_store(
        session, settings.out, f"{settings.judge_model}__judge-check", identity
    ) as store:
        about = f"{settings.data}: {len(articles)} articles, {len(pairs)} summaries"
        session.display.summary({"Data": about, "Judge": settings.judge_model})
        with session.display:
            verdicts = panel.judge(session, store, pairs)
        if verdicts is None:
            return
        scores, found = iter(verdicts.scores), []
        for _, summaries in articles:
            rated = [(next(scores), experts) for _, experts in summaries]
            by_name = {
                name: _spearman([(ours[name], experts[theirs]) for ours, experts in rated])
                for name, theirs in NEAREST_RATING.items()
            }
            found.append(by_name | {"mean": mean(by_name.values())})
        means = {name: mean(row[name] for row in found) for name in found[0]}
        intervals = {name: interval(row[name] for row in found) for name in found[0]}
        summary = {"format": FORMAT, "num_examples": len(articles), "spearman": means}
        summary |= {"confidence_intervals": intervals, **verdicts.facts}
        summary["wall_clock_seconds"] = round(time.monotonic() - began, 2)
        store.write(SUMMARY, json.dumps(summary, indent=2))

    table = [[n, NEAREST_RATING.get(n, ""), show(means[n]), show(intervals[n])] for n in means]
    session.display.table(["Criterion", "Experts' rating", "Spearman", "95% interval"], table)
    scale = f"0 is chance. GPT-4 reached {GPT4_IN_THE_PAPER} with the G-Eval paper's own criteria."
    session.display.summary({"Scale": scale, **verdicts.closing, "Saved": str(store.folder)})
    verdicts.require_a_rating()


def _spearman(pairs: Sequence[tuple[float | None, float]]) -> float | None:
    """Spearman's correlation. None if the experts' scores are constant; 0 if the judge's are."""
    from scipy import stats

    known = [pair for pair in pairs if pair[0] is not None]
    if len({experts for _, experts in known}) < 2:
        return None
    if len({ours for ours, _ in known}) < 2:
        return 0.0
    return float(stats.spearmanr(*zip(*known, strict=True)).statistic)


def _read(settings: JudgeCheckSettings) -> list[Article]:
    if not settings.data:
        raise InputError("Pass --data, with SummEval or your own ratings in its form.")
    files = [
        file for split in locate(SourceSettings(data=settings.data)).values() for file in split
    ]
    rows = [row for file in files for row in read_table(file, ["source", "summaries"])]
    if not (rows := rows if settings.num_examples < 0 else rows[: settings.num_examples]):
        raise InputError(f"No article of {settings.data} is chosen. Check it, and --num-examples.")
    return [_article(row) for row in rows]


def _article(row: Row) -> Article:
    def rated(item: Any) -> tuple[str, dict[str, float]]:
        entry = Row(row.where, item)
        ratings = {name: float(entry.get(name)) for name in NEAREST_RATING.values()}
        if entry.get("summary") is None or not all(map(math.isfinite, ratings.values())):
            raise ValueError
        return text_of(entry.get("summary")), ratings

    try:
        if source := text_of(row.get("source")):
            return source, [rated(item) for item in row.get("summaries")]
    except (TypeError, ValueError, AttributeError):
        pass
    raise InputError(
        f"{row.where}, must have a source and summaries, each with a summary and numbers for "
        "consistency, relevance and coherence."
    )


COMMAND = Command("Measure how well a judge agrees with human experts.", JudgeCheckSettings, run)
