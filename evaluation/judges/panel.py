"""Every criterion's score for every summary, from whichever judge was chosen."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from evaluation.geval import Criterion, question
from evaluation.intervals import mean
from evaluation.judges.cost import Usage
from evaluation.judges.failures import ADVICE, DOES_NOT_FIT, TOO_LONG, JudgeError
from evaluation.judges.local import LocalJudge
from evaluation.judges.settings import JudgeSettings
from evaluation.store import Store, key_of
from evaluation.subject import ResultSettings
from mlxcluster.algorithms.fleet_predictor import FleetPredictor
from mlxcluster.command import Session
from mlxcluster.data import Message
from mlxcluster.errors import ClusterError
from mlxcluster.lm import find_model

log = logging.getLogger(__name__)

Pair = tuple[str, str]  # A document and its summary.


@dataclass(frozen=True)
class Verdicts:
    scores: list[dict[str, float | None]]  # By summary and criterion. None is missing.
    facts: dict[str, Any]  # For summary.json.
    closing: dict[str, str]  # For the lines under the table.

    def require_a_rating(self) -> None:
        if not self.facts["judge_methods"]:
            judge = self.facts["judge_model"]
            raise ClusterError(f"The judge {judge} rated nothing. Try another --judge-model.")


class Panel:
    def __init__(
        self, settings: JudgeSettings, criteria: Sequence[Criterion], ranks: ResultSettings
    ) -> None:
        self._settings = settings
        self._criteria = criteria
        self._ranks = ranks
        name = settings.local_judge
        self._source = None if name is None else find_model(name)
        # A local judge is deterministic.
        self._rounds = 1 if self._source else settings.num_eval_rounds

    @property
    def identity(self) -> dict[str, Any]:
        """What identifies the judging. Scores are comparable only where this is the same."""
        questions = [question(criterion, "", "") for criterion in self._criteria]
        model = f"local:{self._source.fingerprint}" if self._source else self._settings.judge_model
        return {"model": model, "questions": key_of(questions)}

    def judge(self, session: Session, store: Store, pairs: Sequence[Pair]) -> Verdicts | None:
        """The leader passes the pairs and gets the verdicts. A local judge uses all ranks."""
        pairs = session.group.gather_json(pairs)[0]
        asked = [{c.name: self._questions(c, *pair) for c in self._criteria} for pair in pairs]
        by_pair = [
            {k: q for questions in row.values() for k, q in questions.items()} for row in asked
        ]
        if self._source:
            work = {key: chat for questions in by_pair for key, chat in questions.items()}
            self._ask_ranks(session, store, work)
        if session.group.rank > 0:
            return None
        if not self._source:
            self._ask_server(session, store, by_pair)

        def score(keys: dict[str, Any]) -> float | None:
            return mean(store.values[key]["score"] for key in keys if key in store.values)

        scores = [{name: score(keys) for name, keys in row.items()} for row in asked]
        keys = [key for questions in by_pair for key in questions]
        return self._account(store, scores, keys)

    def _questions(
        self, criterion: Criterion, document: str, summary: str
    ) -> dict[str, list[Message]]:
        chat = question(criterion, document, summary)
        judge = self._source.fingerprint if self._source else self._settings.judge_model
        return {key_of("judgement", judge, chat, round_): chat for round_ in range(self._rounds)}

    def _ask_ranks(self, session: Session, store: Store, work: dict[str, list[Message]]) -> None:
        assert self._source
        judge = LocalJudge(self._source)

        def load() -> FleetPredictor:
            return session.load(judge.demand(work.values()), self._ranks, self._ranks.dtype)

        def rate(model: FleetPredictor, chats: Sequence[list[Message]]) -> Sequence[Any]:
            return judge.rate(model.predictor, chats)

        store.share_out("judging", work, len(self._criteria), load, rate)

    def _ask_server(
        self, session: Session, store: Store, by_pair: list[dict[str, list[Message]]]
    ) -> None:
        from evaluation.judges.remote import RemoteJudge  # The openai package is slow to import.

        seen, size = set(store.values), self._settings.eval_batch_size
        batches = []
        for first in range(0, len(by_pair), size):
            batch = {
                k: q
                for row in by_pair[first : first + size]
                for k, q in row.items()
                if k not in seen
            }
            seen.update(batch)
            batches += [batch] if batch else []
        if not batches:
            return
        estimate = Usage.estimate(chat for batch in batches for chat in batch.values())
        session.display.summary({"Budget": f"about {estimate.describe(self._settings)}"})
        done = itertools.count()

        def advance() -> None:
            session.display.count("judging", next(done), estimate.calls)

        advance()
        try:
            RemoteJudge(self._settings, store, advance).ask_all(batches)
        except JudgeError as error:
            kept = "What is done is kept: run the same command again to go on."
            raise JudgeError(f"{error} {kept}") from error

    def _account(
        self, store: Store, scores: list[dict[str, float | None]], keys: list[str]
    ) -> Verdicts:
        methods = Counter(store.values[key]["method"] for key in keys if key in store.values)
        missing = {c.name: sum(row[c.name] is None for row in scores) for c in self._criteria}
        usage = Usage.total(entry["usage"] for entry in store.entries if "usage" in entry)
        if methods["sampled"]:
            log.warning(
                f"The judge gave no token probabilities for {methods['sampled']} questions, "
                "so their scores are means of sampled replies."
            )
        reasons = _explain_missing(store, keys)
        served = sorted({store.values.get(key, {}).get("served", "") for key in keys} - {""})
        if len(served) > 1:
            log.warning(f"These scores mix several models: {', '.join(served)}. Use a new --out.")
        facts = {
            "judge_model": self._settings.judge_model,
            "judge": self.identity | ({"served": served} if served else {}),
            "judge_methods": dict(methods),
            "judge_usage": asdict(usage),
            "missing_judgements": missing,
            "missing_reasons": dict(reasons),
            "incomplete": bool(reasons),
            "evaluation_cost_usd": usage.dollars(self._settings),
        }
        closing = {"Cost": "nothing" if self._source else usage.describe(self._settings)}
        if reasons:
            counts = ", ".join(f"{count} {reason}" for reason, count in reasons.items())
            closing["Missing"] = f"{reasons.total()} judgements: {counts}"
        if sampled := methods["sampled"]:
            closing["Sampled"] = f"{sampled} scores, for which the judge gave no probabilities"
        return Verdicts(scores, facts, closing)


def _explain_missing(store: Store, keys: list[str]) -> Counter[str]:
    """Warn once for each reason, and count them. A local judge records none: it has only one."""
    last_attempts = {entry["key"]: entry for entry in store.entries}
    problems: defaultdict[str, list[str]] = defaultdict(list)
    for attempt in (last_attempts[key] for key in keys if key not in store.values):
        reason = attempt.get("reason", TOO_LONG)
        problems[reason].append(attempt.get("problem", DOES_NOT_FIT))
    for reason, found in problems.items():
        log.warning(
            f"{len(found)} of {len(keys)} judgements are missing, and left out of the means "
            f"({found[-1]}).{ADVICE[reason]} The same command asks only for those."
        )
    return Counter({reason: len(found) for reason, found in problems.items()})
