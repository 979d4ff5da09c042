"""The built-in tasks and rewards."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from evaluation import overlap
from evaluation.answers import final_number


@dataclass(frozen=True)
class Task:
    system_prompt: str
    rewards: tuple[str, ...]
    max_tokens: int = 128


TASKS = {
    # Without "in one sentence", a small model rambles to the limit every time, the rewards
    # of a group tie, and nothing is learned.
    "summarize": Task("Summarize the post in one sentence.", ("length", "rouge_l")),
    "gsm8k": Task(
        "Solve the problem. Reason step by step between <think> and </think>, "
        "then give only the final number between <answer> and </answer>.",
        ("correct", "format:0.5"),
        max_tokens=256,
    ),
    "arithmetic": Task(
        "Solve the problem. End with the answer, as a number.", ("correct",), max_tokens=96
    ),
    "custom": Task("", ()),
}

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_WELL_FORMED = re.compile(r"\s*<think>.+</think>\s*<answer>.+</answer>\s*", re.DOTALL)


@dataclass(frozen=True)
class Attempt:
    """What a built-in reward sees of a completion."""

    text: str
    tokens: int
    target_tokens: int
    reference: str


def length(attempt: Attempt) -> float:
    return -abs(attempt.tokens - attempt.target_tokens) / attempt.target_tokens


def correct(attempt: Attempt) -> float | None:
    expected = final_number(attempt.reference)
    return None if expected is None else float(final_number(attempt.text) == expected)


def tagged(attempt: Attempt) -> float:
    """1 for reasoning and an answer in their tags. Each tag used once earns an eighth, so
    that a model which never gets it all right still has somewhere to go."""
    used_once = sum(attempt.text.count(tag) == 1 for tag in _TAGS)
    return (
        1.0 if used_once == len(_TAGS) and _WELL_FORMED.fullmatch(attempt.text) else used_once / 8
    )


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")


BUILT_IN_REWARDS: dict[str, Callable[[Attempt], float | None]] = {
    "length": length,
    "exact_match": lambda attempt: float(_plain(attempt.text) == _plain(attempt.reference)),
    "rouge_l": lambda attempt: overlap.rouge_l(attempt.text, attempt.reference),
    "meteor": lambda attempt: overlap.meteor(attempt.text, attempt.reference),
    "bleu": lambda attempt: overlap.bleu(attempt.text, attempt.reference),
    "correct": correct,
    "format": tagged,
}
NEED_A_REFERENCE = ("rouge_l", "meteor", "bleu", "correct", "exact_match")
