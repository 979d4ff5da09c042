"""Word problems with three-digit numbers, and the calculator that solves them.

`--data calculator` has the problems. `--data calculator-episodes` has worked chats for SFT. Both
are generated from model-written templates. Problems with the same numbers are all in one split,
and the chats are made from training problems only.
"""

import ast
import functools
import operator
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from mlxcluster.arrays.random import Stream
from mlxcluster.data.arithmetic import (
    NAMES,
    SIZES,
    STORIES,
    THINGS,
    fill_splits,
    generated_files,
)

PROBLEMS, EPISODES = "calculator", "calculator-episodes"
VERSION = 1
LONGEST_EXPRESSION = 200

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_STORIES = STORIES | {
    "{b} - {a}": (
        "{who} has {a} {things} and wants to have {b}. How many more does {who} need?",
        "After {a} {things} were sold from a stock of {b}, how many remained?",
    ),
    "{a} - {b} - {c}": (
        "A shop had {a} {things}. It sold {b} on Monday and {c} on Tuesday. How many are left?",
    ),
    "{a} * {b} + {c}": (
        "{who} packs {a} crates of {b} {things} each, and has {c} over. How many are there in all?",
    ),
}


def calculator(expression: str) -> str:
    """Works out a sum.

    Args:
        expression: Numbers with + - * / and brackets.
    """
    if len(text := str(expression).strip()) > LONGEST_EXPRESSION:
        raise ValueError("The expression is too long.")
    value = _value(ast.parse(text, mode="eval").body)
    return str(value.numerator if value.denominator == 1 else float(value))


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_value(left), _value(right))
    raise ValueError("Use only numbers, + - * / and brackets.")


class _Problem(NamedTuple):
    question: str
    expression: str
    answer: str


def problem_files() -> dict[str, list[Path]]:
    def rows(split: str) -> list[dict[str, Any]]:
        return [
            {"question": question, "answer": f"{expression} = {answer}\n#### {answer}"}
            for question, expression, answer in _problems()[split]
        ]

    return generated_files(f"{PROBLEMS}-{VERSION}", SIZES, rows)


def episode_files() -> dict[str, list[Path]]:
    def rows(split: str) -> list[dict[str, Any]]:
        from transformers.utils import get_json_schema

        tools = [get_json_schema(calculator)]
        return [{"messages": _chat(problem), "tools": tools} for problem in _problems()[split]]

    return generated_files(f"{EPISODES}-{VERSION}", ("train", "validation"), rows)


def _chat(problem: _Problem) -> list[dict[str, Any]]:
    call = {"name": "calculator", "arguments": {"expression": problem.expression}}
    return [
        {"role": "user", "content": problem.question},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "name": "calculator", "content": problem.answer},
        {"role": "assistant", "content": f"The answer is {problem.answer}."},
    ]


@functools.cache
def _problems() -> dict[str, list[_Problem]]:
    return fill_splits(_endless())


def _endless() -> Iterator[tuple[str, _Problem]]:
    """Problems, each with its first two numbers in order."""
    stream = Stream(PROBLEMS, VERSION)

    def any_of(choices: Any) -> Any:
        return choices[int(stream.uniform(1)[0] * len(choices))]

    while True:
        form = any_of(list(_STORIES))
        numbers = {name: any_of(range(100, 1000)) for name in "abc"}
        words = {"who": any_of(NAMES), "things": any_of(THINGS)}
        question = any_of(_STORIES[form]).format(**numbers, **words)
        expression = form.format(**numbers)
        if int(answer := calculator(expression)) > 1:
            yield str(sorted([numbers["a"], numbers["b"]])), _Problem(question, expression, answer)
