"""The number that a worked solution ends on, read as people write numbers."""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])[-\u2212])?     # A sign, but not the dash of 10-3.
    [$€£]?
    (?:(?P<whole>\d+)[ ](?=\d+/[1-9]))?  # The 1 of 1 1/2.
    (?P<value>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)
    (?:/(?P<denominator>[1-9]\d*))?
    """,
    re.VERBOSE | re.ASCII,
)
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL | re.IGNORECASE)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_LATEX = {r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r"\1/\2", r"\{,\}|,\\!|\\,": ",", r"\\\$": "$"}
_MAX_DIGITS = 100


def final_number(text: str) -> Fraction | None:
    """The last number in the last `<answer>` tag or box, or after `####`, or else in the text."""
    for pattern, plain in _LATEX.items():
        text = re.sub(pattern, plain, text)
    marked = _TAGGED.findall(text) or _BOXED.findall(text)
    numbers = list(_NUMBER.finditer(marked[-1] if marked else text.rpartition("####")[2]))
    if not numbers or len((last := numbers[-1])[0]) > _MAX_DIGITS:
        return None
    value = Fraction(last["value"].replace(",", "")) / int(last["denominator"] or 1)
    value += int(last["whole"] or 0)
    return -value if last["minus"] else value
