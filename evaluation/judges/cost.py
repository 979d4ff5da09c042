"""What a judge charges."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from evaluation.judges.settings import JudgeSettings

# OpenAI's list prices of 2025, in dollars per million tokens: prompt, cached prompt, reply.
PRICES = {
    "gpt-4o-mini": (0.15, 0.075, 0.60),
    "gpt-4o": (2.50, 1.25, 10.00),
    "gpt-4.1": (2.00, 0.50, 8.00),
    "gpt-4.1-mini": (0.40, 0.10, 1.60),
    "gpt-4.1-nano": (0.10, 0.025, 0.40),
}
CHARS_PER_TOKEN = 4
REPLY_TOKENS = 5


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
            for name, count in part.items():
                setattr(usage, name, getattr(usage, name) + count)
        return usage

    @classmethod
    def estimate(cls, questions: Iterable[Iterable[Mapping[str, str]]]) -> "Usage":
        sizes = [sum(len(message["content"]) for message in chat) for chat in questions]
        return cls(len(sizes), sum(sizes) // CHARS_PER_TOKEN, 0, REPLY_TOKENS * len(sizes))

    def dollars(self, settings: JudgeSettings) -> float | None:
        """None where the price is not known."""
        if not self.calls:
            return 0.0
        prices = PRICES.get(settings.judge_model)
        if (given := settings.judge_input_price) is not None:
            prices = given, given, prices[2] if prices else 0.0
        if prices is None:
            return None
        reply = prices[2] if settings.judge_output_price is None else settings.judge_output_price
        fresh = self.prompt_tokens - self.cached_tokens
        return (
            fresh * prices[0] + self.cached_tokens * prices[1] + self.completion_tokens * reply
        ) / 1e6

    def describe(self, settings: JudgeSettings) -> str:
        dollars = self.dollars(settings)
        price = (
            "at an unknown price (--judge-input-price)" if dollars is None else f"${dollars:.4f}"
        )
        return (
            f"{self.calls} calls, {self.prompt_tokens + self.completion_tokens:,} tokens, {price}"
        )
