"""What a judge charges, and whether that is far more than was estimated."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

from evaluation.judges.settings import JudgeSettings
from mlxcluster.data import Message

# OpenAI's list prices of 2025, in dollars per million tokens: prompt, cached prompt, reply.
PRICES = {
    "gpt-4o-mini": (0.15, 0.075, 0.60),
    "gpt-4o": (2.50, 1.25, 10.00),
    "gpt-4.1": (2.00, 0.50, 8.00),
    "gpt-4.1-mini": (0.40, 0.10, 1.60),
    "gpt-4.1-nano": (0.10, 0.025, 0.40),
}
BYTES_PER_TOKEN = 4
REPLY_TOKENS = 5
# No overrun is reported below this: it costs cents, and one outlier could cause it.
SMALL_CHANGE_TOKENS = 100_000


def size_of(chat: Iterable[Message]) -> int:
    """A chat's size in bytes, which predict tokens across scripts better than characters do."""
    return sum(len(message["content"].encode(errors="replace")) for message in chat)


@dataclass
class Usage:
    calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # These are among the prompt tokens.
    completion_tokens: int = 0

    @classmethod
    def total(cls, parts: Iterable[Mapping[str, int]]) -> "Usage":
        usage = cls()
        for part in parts:
            usage.add(cls(**part))
        return usage

    @classmethod
    def estimate(cls, questions: Iterable[Iterable[Message]]) -> "Usage":
        sizes = [size_of(chat) for chat in questions]
        return cls(len(sizes), sum(sizes) // BYTES_PER_TOKEN, 0, REPLY_TOKENS * len(sizes))

    def add(self, other: "Usage") -> None:
        for name, count in asdict(other).items():
            setattr(self, name, getattr(self, name) + count)

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def dollars(self, settings: JudgeSettings) -> float | None:
        """None where a price is not known, or the server counts no tokens."""
        if not self.calls:
            return 0.0
        prompt, cached, reply = _prices(settings)
        if prompt is None or cached is None or reply is None or not self.tokens:
            return None
        fresh = max(0, self.prompt_tokens - self.cached_tokens)
        return (fresh * prompt + self.cached_tokens * cached + self.completion_tokens * reply) / 1e6

    def describe(self, settings: JudgeSettings) -> str:
        if self.calls and not self.tokens:
            return f"{self.calls} calls, whose tokens the judge did not report"
        counts = f"{self.calls} calls, {self.tokens:,} tokens"
        if (dollars := self.dollars(settings)) is not None:
            return f"{counts}, ${dollars:.4f}"
        prompt, _, reply = _prices(settings)
        flags = {"--judge-input-price": prompt, "--judge-output-price": reply}
        missing = " and ".join(flag for flag, price in flags.items() if price is None)
        return f"{counts}, at an unknown price (pass {missing})"


def _prices(settings: JudgeSettings) -> tuple[float | None, float | None, float | None]:
    listed = PRICES.get(settings.judge_model) if settings.is_openai else None
    prompt, cached, reply = listed or (None, None, None)
    if settings.judge_input_price is not None:
        prompt = cached = settings.judge_input_price
    if settings.judge_output_price is not None:
        reply = settings.judge_output_price
    return prompt, cached, reply


class Budget:
    """What the questions so far have cost, beside the estimate for those same questions."""

    def __init__(self, settings: JudgeSettings) -> None:
        self._settings = settings
        self._estimated, self._spent = Usage(), Usage()

    def charge(self, chat: list[Message], usage: Usage) -> None:
        self._estimated.add(Usage.estimate([chat]))
        self._spent.add(usage if usage.tokens else Usage.estimate([chat] * usage.calls))

    @property
    def is_overrun(self) -> bool:
        is_large = self._spent.tokens > SMALL_CHANGE_TOKENS
        return is_large and self._overrun > self._settings.judge_max_overrun

    def describe_overrun(self) -> str:
        return (
            f"costs {self._overrun:.0f} times the estimate: {self._estimated.calls} questions took "
            f"{self._spent.describe(self._settings)}. To accept that, pass --judge-max-overrun "
            f"{math.ceil(2 * self._overrun)}. A judge that gives probabilities and does not "
            "reason costs less."
        )

    @property
    def _overrun(self) -> float:
        """Actual over estimated cost: the larger of the ratios in tokens and in dollars."""
        spent, estimated = (x.dollars(self._settings) for x in (self._spent, self._estimated))
        in_dollars = spent / estimated if spent and estimated else 0.0
        return max(in_dollars, self._spent.tokens / self._estimated.tokens)
