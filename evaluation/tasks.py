"""The built-in tasks and rewards."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from evaluation import overlap
from evaluation.answers import final_number, is_numeric_answer
from mlxcluster.data import Examples, gym
from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.lm.template import END_THINK, THINK

USUAL_TARGET_TOKENS = 64
JUDGED_REFERENCES, MOSTLY = 256, 0.95


@dataclass(frozen=True)
class Task:
    system_prompt: str
    rewards: tuple[str, ...]
    max_tokens: int | None = None  # None: as the references need.


TASKS = {
    # Without "in one sentence", a small model rambles to the limit every time, the rewards
    # of a group tie, and nothing is learned.
    "summarize": Task("Summarize the post in one sentence.", ("overlap",)),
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
GYM = Task(
    "Solve the problem. End with only the final answer, between <answer> and </answer>.",
    (gym.REWARD,),
    max_tokens=512,
)
# For the bundled sample. A length is what a small model learns within a few minutes.
SAMPLE_REWARDS = ("length", "rouge_l")

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_WELL_FORMED = re.compile(r"\s*<think>.+</think>\s*<answer>.+</answer>\s*", re.DOTALL)


@dataclass(frozen=True)
class Attempt:
    """What a built-in reward sees of a completion."""

    text: str  # With the `<think>` that the template may have written for it.
    tokens: int
    answer_tokens: int  # Without its reasoning.
    reference: str
    reference_tokens: int
    target_tokens: int | None

    @property
    def texts(self) -> tuple[str, str]:
        """What is compared word by word."""
        return without_reasoning(self.text), without_reasoning(self.reference)


def task_named(name: str) -> Task:
    if name.startswith(gym.PREFIX):
        return GYM
    if name not in TASKS:
        raise InputError(
            f"--task must be one of {', '.join(TASKS)} or gym:NAME, not {name!r}."
            + did_you_mean(name, TASKS)
        )
    return TASKS[name]


def without_reasoning(text: str) -> str:
    """Reasoning that never ends leaves no answer."""
    _, closing, answer = text.rpartition(END_THINK)
    return "" if not closing and text.lstrip().startswith(THINK) else answer


def reward_for(examples: Examples) -> str:
    """The built-in reward that measures agreement with references like these."""
    answered = examples.take(examples.has_reference()).sample(JUDGED_REFERENCES)
    numbers = sum(is_numeric_answer(example.reference or "") for example in answered)
    return "correct" if numbers and numbers >= MOSTLY * len(answered) else "overlap"


def length(attempt: Attempt) -> float:
    if not attempt.target_tokens and attempt.reference:
        return -abs(attempt.answer_tokens - attempt.reference_tokens) / attempt.reference_tokens
    target = attempt.target_tokens or USUAL_TARGET_TOKENS
    return -abs(attempt.tokens - target) / target


def scaled_overlap(attempt: Attempt) -> float:
    """ROUGE-L, scaled down by up to half for a wrong length.

    The length is a factor, so it earns nothing by itself, and junk scores at most 0. Below 0, junk
    is ranked by length, or a group of only junk would tie. Any length from the reference's up to a
    longer target is right, so padding gains nothing.
    """
    text, reference = attempt.texts
    most = attempt.target_tokens or attempt.reference_tokens
    least, tokens = min(most, attempt.reference_tokens), attempt.answer_tokens
    fit = min(1.0, tokens / least, most / tokens)
    is_same = text.strip() == reference.strip()  # An exact match counts even if it has no words.
    shared = 1.0 if is_same else overlap.rouge_l(text, reference)
    return shared * (1 + fit) / 2 if shared else (fit - 1) / 10


def correct(attempt: Attempt) -> float | None:
    expected = final_number(attempt.reference)
    return None if expected is None else float(final_number(attempt.text) == expected)


def tagged(attempt: Attempt) -> float:
    """The format reward: 1 for reasoning and an answer in their tags.

    Each tag that is used once earns an eighth, so that partial progress has a gradient too.
    """
    used_once = sum(attempt.text.count(tag) == 1 for tag in _TAGS)
    return (
        1.0 if used_once == len(_TAGS) and _WELL_FORMED.fullmatch(attempt.text) else used_once / 8
    )


def exact_match(attempt: Attempt) -> float:
    text, reference = (" ".join(x.casefold().split()).rstrip(".") for x in attempt.texts)
    return float(text == reference)


BUILT_IN_REWARDS: dict[str, Callable[[Attempt], float | None]] = {
    "overlap": scaled_overlap,
    "length": length,
    "exact_match": exact_match,
    "rouge_l": lambda attempt: overlap.rouge_l(*attempt.texts),
    "meteor": lambda attempt: overlap.meteor(*attempt.texts),
    "bleu": lambda attempt: overlap.bleu(*attempt.texts),
    "correct": correct,
    "format": tagged,
}
NEED_A_REFERENCE = ("overlap", "rouge_l", "meteor", "bleu", "correct", "exact_match")
