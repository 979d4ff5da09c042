"""`evaluate_gsm8k`: how often a model ends on the right number."""

import time
from dataclasses import dataclass

from evaluation.answers import final_number
from evaluation.intervals import mean, pass_at_k
from evaluation.results import finish, new_row
from evaluation.store import open_store
from evaluation.subject import Subject, SubjectSettings
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError
from mlxcluster.settings import setting
from mlxcluster.training.application import Record

PUBLIC_DATA = "openai/gsm8k"


@dataclass(frozen=True, kw_only=True)
class Gsm8kSettings(SubjectSettings):
    """Sampling."""

    num_samples: int = setting(
        0,
        "Also sample this many solutions a problem, for pass@k up to it.",
        at_least=0,
        at_most=1024,
    )
    temperature: float = setting(0.8, "For those samples. Accuracy is greedy.", at_least=0.01)
    seed: int = setting(0, "For those samples.")


def run(settings: Gsm8kSettings, session: Session) -> None:
    began, count = time.monotonic(), settings.num_samples
    subject = Subject(settings, "gsm8k", PUBLIC_DATA, session.group)
    subject.data.require_references("evaluate_gsm8k")
    examples = [prompt.example for prompt in subject.prompts]
    for example in examples:
        if final_number(example.reference or "") is None:
            raise InputError(
                f"{example.row.where}: the answer holds no number. Fix or drop the row."
            )
    sampling = (count, settings.temperature, settings.seed)
    identity = subject.identity(session)
    identity |= {"command": "gsm8k", "sampling": sampling if count else None}

    with open_store(session, settings.out, subject.tag, identity) as store:
        session.display.summary(subject.summary)
        with session.display:
            greedy = subject.generate(session, store)
            sampled = subject.generate(session, store, *sampling) if count else [[] for _ in greedy]
        if session.group.rank > 0:
            return
        ks = [k for k in range(1, count + 1) if k in (5, 10, count) or k.bit_count() == 1]
        rows: list[Record] = []
        for idx, (example, [best], samples) in enumerate(
            zip(examples, greedy, sampled, strict=True)
        ):
            answer = final_number(example.reference or "")
            right = sum(final_number(sample.whole) == answer for sample in samples)
            scores: Record = {"accuracy": final_number(best.whole) == answer}
            scores |= {f"pass@{k}": pass_at_k(count, right, k) for k in ks}
            rows.append(
                new_row(idx, example, best, scores) | {"samples": [s.text for s in samples]}
            )
        facts = {"accuracy": mean(row["scores"]["accuracy"] for row in rows)}
        finish(session, store, rows, facts, subject.summary, {}, began)


COMMAND = Command("Measure accuracy and pass@k on arithmetic word problems.", Gsm8kSettings, run)
