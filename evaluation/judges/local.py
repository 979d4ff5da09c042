"""A judge that the ranks run themselves.

The start of its reply is prefilled, so it cannot ramble, and each rating's probability is computed
exactly rather than read from the top log-probabilities.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from evaluation.geval import SCALE, SCORE_LABEL, expectation
from mlxcluster.data import Message
from mlxcluster.lm import ChatEncoder, ModelSource, Predictor
from mlxcluster.lm.footprint import Demand


class LocalJudge:
    def __init__(self, source: ModelSource) -> None:
        self._source, self._chats = source, ChatEncoder(source)
        self._tokenizer = self._chats.tokenizer
        self._context_tokens = source.context_tokens or math.inf
        self._opening = self._tokenizer.encode_text(SCORE_LABEL)
        # " 4" is one token in some vocabularies and two in others, and "4" is the same rating.
        spellings = [(digit, f"{space}{digit}") for digit in SCALE for space in ("", " ")]
        self._ratings = {tuple(self._after_opening(text)): digit for digit, text in spellings}

    def demand(self, chats: Iterable[list[Message]]) -> Demand:
        longest = self._chats.prompt(max(chats, key=lambda chat: len(str(chat))))
        return Demand(
            source=self._source,
            prompts=1,
            rows=len(self._ratings),
            prompt_tokens=int(min(len(longest), self._context_tokens)),
            row_tokens=max(map(len, self._ratings)),
            micro_batch=len(self._ratings),
            fixed=("--quantize", "--max-prompt-tokens"),
        )

    def rate(
        self, predictor: Predictor, chats: Sequence[list[Message]]
    ) -> list[dict[str, Any] | None]:
        return [self._rate(predictor, chat) for chat in chats]

    def _rate(self, predictor: Predictor, chat: list[Message]) -> dict[str, Any] | None:
        prompt = self._chats.prompt(chat) + self._opening
        if len(prompt) + max(map(len, self._ratings)) > self._context_tokens:
            return None
        log_probs = predictor.score(prompt, list(self._ratings))
        starts = np.cumsum([0, *map(len, self._ratings)])[:-1]
        totals = np.add.reduceat(log_probs.astype(np.float64), starts)
        weights = dict.fromkeys(SCALE, 0.0)
        for digit, weight in zip(
            self._ratings.values(), np.exp(totals - totals.max()), strict=True
        ):
            weights[digit] += float(weight)
        return {"score": expectation(weights), "method": "exact"}

    def _after_opening(self, text: str) -> list[int]:
        """The text's tokens in context, since some tokenizers put a space before a first word."""
        whole, count = self._tokenizer.encode_text(SCORE_LABEL + text), len(self._opening)
        return (
            whole[count:] if whole[:count] == self._opening else self._tokenizer.encode_text(text)
        )
