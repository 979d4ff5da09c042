"""`evaluate_summarization`: G-Eval, ROUGE and length of a model's summaries."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from evaluation import overlap
from evaluation.geval import CRITERIA, PASS_MARK, load_criteria
from evaluation.intervals import interval, mean
from evaluation.judges.panel import Panel, Verdicts
from evaluation.judges.settings import JudgeSettings
from evaluation.results import document_of, finish, new_row, show
from evaluation.rewards import Completion
from evaluation.store import key_of, open_store
from evaluation.subject import Subject, SubjectSettings
from evaluation.tasks import without_reasoning
from mlxcluster.command import Command, Session
from mlxcluster.data import Example
from mlxcluster.data.dataset import read_examples
from mlxcluster.data.rows import text_of
from mlxcluster.errors import InputError
from mlxcluster.settings import setting
from mlxcluster.training.application import Record, Summary

PUBLIC_DATA = "mlabonne/smoltldr"
ROUGE = ("rougeL", "rouge1", "rouge2")


@dataclass(frozen=True, kw_only=True)
class SummarizationSettings(JudgeSettings, SubjectSettings):
    """Summaries."""

    summaries: str | None = setting(
        None,
        "Judge given text and run no model: a table of prompt, generated and perhaps reference.",
        metavar="FILE",
    )
    criteria: str | None = setting(None, "A YAML file of further criteria.", metavar="FILE")
    no_judge: bool = setting(False, "Only ROUGE and length.")


def run(settings: SummarizationSettings, session: Session) -> None:
    began, panel, subject = time.monotonic(), None, None
    if not settings.no_judge:
        if session.group.rank == 0:  # Only rank 0 calls a server.
            settings.check_reachable("; or pass --no-judge for ROUGE and length alone")
        panel = Panel(settings, load_criteria(settings.criteria), settings)
    if settings.summaries:
        examples, completions = _given_summaries(settings)
        tag = f"{Path(settings.summaries).stem}__summaries"
        about = {"Data": f"{settings.summaries}: {len(examples)} given summaries"}
        identity: Record = {
            "set of summaries": key_of(
                [(e.prompt, c.text) for e, c in zip(examples, completions, strict=True)]
            )
        }
    else:
        subject = Subject(settings, "summarize", PUBLIC_DATA, session.group)
        examples = [prompt.example for prompt in subject.prompts]
        tag, about, identity = subject.tag, subject.summary, subject.identity(session)
    about["Judge"] = settings.judge_model if panel else "none"
    identity |= {"command": "summarization", "judge": panel and panel.identity}

    with open_store(session, settings.out, tag, identity) as store:
        session.display.summary(about)
        with session.display:
            if subject:
                completions = [greedy for [greedy] in subject.generate(session, store)]
                subject.unload()
            pairs = [
                (document_of(e), c.answer.strip())
                for e, c in zip(examples, completions, strict=False)
            ]
            verdicts = panel.judge(session, store, pairs) if panel else None
        if session.group.rank > 0:
            return
        rows: list[Record] = [
            new_row(idx, example, completion, _rouge(completion.answer, example.reference))
            | {"geval_scores": {}, "geval_composite": None}
            for idx, (example, completion) in enumerate(zip(examples, completions, strict=True))
        ]
        facts, closing = _add_verdicts(rows, verdicts)
        finish(session, store, rows, facts, about, closing, began)
    if verdicts:
        verdicts.require_a_rating()


def _given_summaries(settings: SummarizationSettings) -> tuple[list[Example], list[Completion]]:
    if settings.checkpoint_dir or settings.base_model_only or settings.data:
        raise InputError(
            "--summaries runs no model. Drop --checkpoint-dir, --base-model-only and --data."
        )
    given = read_examples(replace(settings, data=settings.summaries), "generated")
    examples = list(settings.sample(given))
    return examples, [Completion([], text_of(e.row.get("generated")), False) for e in examples]


def _rouge(text: str, reference: str | None) -> Record:
    if not reference:
        return {}
    return {kind: overlap.rouge(kind, text, without_reasoning(reference)) for kind in ROUGE}


def _add_verdicts(rows: Sequence[Record], verdicts: Verdicts | None) -> tuple[Record, Summary]:
    """Add the scores. The composite and the pass use the four built-in criteria, and need all."""
    facts: Record = {"judge_model": None, "judge": None, "evaluation_cost_usd": 0.0}
    for row, scores in zip(rows, verdicts.scores if verdicts else (), strict=False):
        four = list(scores.values())[: len(CRITERIA)]
        known = [score for score in four if score is not None]
        is_whole = len(known) == len(four)
        row["geval_scores"] = scores
        row["geval_composite"] = sum(known) if is_whole else None
        row["passed"] = min(known) >= PASS_MARK if is_whole else None

    by_name = {
        name: [row["geval_scores"][name] for row in rows] for name in rows[0]["geval_scores"]
    }
    passed = [row.get("passed") for row in rows]
    facts |= {
        "composite": mean(row["geval_composite"] for row in rows),
        "pass_rate": mean(passed),
        "metric_means": {name: mean(scores) for name, scores in by_name.items()},
        "metric_pass_rates": {
            name: mean(score >= PASS_MARK for score in scores if score is not None)
            for name, scores in by_name.items()
        },
        "confidence_intervals": {"pass_rate": interval(passed)},
    }
    if not verdicts:
        return facts, {}
    rate = f"{show(facts['pass_rate'], '.0%')} ({show(interval(passed), '.0%')})"
    closing = {"Passed": f"{rate} reach {PASS_MARK} on all four criteria"}
    return facts | verdicts.facts, closing | verdicts.closing


COMMAND = Command("Rate a model's summaries with G-Eval and ROUGE.", SummarizationSettings, run)
