"""G-Eval as a reward: the mean of its four criteria, from 0 to 1."""

import logging
from collections.abc import Sequence
from typing import Any

from evaluation.geval import CRITERIA, question
from evaluation.judges.failures import ADVICE, DOES_NOT_FIT, TOO_LONG
from evaluation.judges.local import LocalJudge
from evaluation.judges.settings import JudgeSettings
from evaluation.results import document_of
from evaluation.rewards import Completion
from evaluation.store import key_of
from mlxcluster.data import Example, Message
from mlxcluster.lm import Predictor, find_model

log = logging.getLogger(__name__)


class GevalReward:
    """Each rank asks about the groups that it rewards, and so needs the key or the model."""

    def __init__(self, settings: JudgeSettings) -> None:
        settings.check_reachable()
        self._settings = settings
        self._judge: Predictor | None = None
        self._remote: Any = None
        self.source = None if (name := settings.local_judge) is None else find_model(name)
        self._local = self.source and LocalJudge(self.source)
        self._verdicts: dict[str, Any] = {}
        self._problems: dict[str, str] = {}  # By reason.
        self._reported: set[str] = set()

    def start(self, judge: Predictor | None) -> None:
        self._judge = judge
        if not (self.source or self._remote):
            from evaluation.judges.remote import RemoteJudge  # openai is slow to import.

            self._remote = RemoteJudge(self._settings, self, lambda: None)

    def put(self, key: str, value: Any, **details: Any) -> None:
        self._verdicts[key] = value
        if value is None:
            self._problems[details["reason"]] = details["problem"]

    def __call__(
        self, example: Example, completions: Sequence[Completion], _: object = None
    ) -> list[float | None]:
        """Score a group. A criterion that lacks one judgement is left out for the whole group.

        Leaving it out for one completion would distort that one's advantage. Clarity alone gives no
        reward, since it does not see the document.
        """
        document = document_of(example)
        asked = [[question(c, document, x.answer.strip()) for x in completions] for c in CRITERIA]
        verdicts = self._ask({key_of(chat): chat for chats in asked for chat in chats})
        by_criterion = [[verdicts[key_of(chat)] for chat in chats] for chats in asked]
        whole = [found for found in by_criterion if all(found)]
        for reason in sorted(self._problems.keys() - self._reported):
            self._reported.add(reason)
            log.warning(
                f"The judge gave no rating for {example.row.where} ({self._problems[reason]}). "
                "Where that happens, geval leaves the criterion out for the whole group."
                + ADVICE[reason]
            )
        if not any(c.sees_document and all(x) for c, x in zip(CRITERIA, by_criterion, strict=True)):
            return [None] * len(completions)
        return [sum(x["score"] for x in each) / len(whole) for each in zip(*whole, strict=True)]

    def _ask(self, chats: dict[str, list[Message]]) -> dict[str, Any]:
        self._verdicts = {}
        if self._local and self._judge:
            verdicts = self._local.rate(self._judge, list(chats.values()))
            for key, verdict in zip(chats, verdicts, strict=True):
                self.put(key, verdict, reason=TOO_LONG, problem=DOES_NOT_FIT)
        else:
            self._remote.ask_all([chats])
        return self._verdicts
