"""Extracting the final number of a worked solution, in the notations that people use."""

import re
from fractions import Fraction

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)])[-\u2212])?     # A sign, but not the dash of 10-3.
    [$€£¥₹]?
    (?:(?P<whole>\d+)[ ](?=\d+/[1-9]))?  # The 1 of 1 1/2.
    (?P<value>(?:\d{1,3}(?:(?:,\d\d){1,9},\d{3}|(?:,\d{3})+)(?!\d)|\d+)(?:\.\d+)?|\.\d+)
    (?:/(?P<denominator>[1-9]\d*))?
    """,
    re.VERBOSE | re.ASCII,
)
_MAX_DIGITS = 100
# LaTeX, and the separators of other scripts.
_SPELLINGS = {
    r"(?<=\d)(?=\\[dt]?frac)": " ",
    r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
    r"\\[dt]?frac(\d)(\d)": r"\1/\2",
    r"\{,\}|,\\!|(?<=\d)(?:\\,|[\u00a0\u2009\u202f\u066c\uff0c])(?=\d{3})": ",",
    r"(?<=\d)[\u066b\uff0e](?=\d)": ".",
    r"\uff0d": "-",
    r"\\([$%])": r"\1",
    r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}": r"\1",
    r"\r\n?": "\n",
}

# Reasoning that is never closed lasts until an answer tag that ends the text.
_REASONING = re.compile(r"<think>.*?(?:</think>|(?=<answer>[^<]*</answer>\s*\Z)|\Z)", re.S | re.I)
_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.S | re.I)
_OPEN_TAG = re.compile(r"<answer>((?:(?!<answer>).)*)\Z", re.S | re.I)
_BOX = re.compile(r"\\boxed ?\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_LEAD_IN = r"(?:(?:the )?(?:final )?answer(?: is)?:?|[a-z] ?=)"
_HASHES = re.compile(rf"####[\s*]*(?:{_LEAD_IN}[\s*]*)?((?:\\\(|[-\u2212$€£¥₹.])*\d.*)", re.I)
# The number of `#### Step 2`, or of `#### 1. Introduction` with a section under it.
_HEADING_NUMBER = re.compile(
    r"""
    ^[ ]{0,3}\#{1,6}[ *]*
    (?: (?i:step|part|section)[ ]\d+
      | \d+(?:\.\d+)*(?=(?:[.):][ *]+[^\W\d]|[ ][A-Z][a-z]).*(?<![.!])\n\s*\S) )
    """,
    re.VERBOSE | re.MULTILINE,
)

_OPERATOR = r"(?:[-+*/^\u00d7\u00f7\u2013\u2212]|\\times|\\cdot|\\div)"
# Text next to a number that makes it a term of a larger expression.
_TERM_BEFORE = re.compile(
    rf" *(?:{_OPERATOR}|x) *[({{$]*\.?\d| *\\(?:pi|sqrt|frac)|[a-z] *{_OPERATOR}|[xyz]\b"
)
_TERM_AFTER = re.compile(r"(?:\\(?:sqrt|[dt]?frac).{,40}|[+^/][ {]*)\Z")
_ANOTHER = re.compile(
    r"""
    [ ,;|]+(?:(?:and|to)[ ])?[-$€£¥₹]*\d    # 17, 18
    | [^\d\n.]{,40}\bor[ ][a-z ]{,20}[-$€£¥₹]*\d  # 17 eggs, or maybe 18
    | \s+[-$€£¥₹]*[\d.,]+(?:\n|\s*\Z)        # One on each line.
    """,
    re.VERBOSE,
)
_ASIDE = re.compile(r" \((?!or )[^()]*\)(?! *[-+*/=])|[,;]? (?:because|since)\b.*|\. .*|\n.*", re.S)
_DECORATION = " \t\n*$\\()[]"


def final_number(text: str) -> Fraction | None:
    """The last marked answer, or where nothing is marked the last number. Reasoning is skipped.

    The marks are an `<answer>` tag, a box and `####`. One that holds a list of guesses, or a
    sum that is not worked out, gives None.
    """
    text = _visible(text)
    if (marked := _marked(text)) is not None:
        stated = _stated(marked)
        return _value(stated) if stated else None
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def is_numeric_answer(reference: str) -> bool:
    """Whether it is a bare number or marks one as its answer, unlike prose that holds numbers."""
    text = _visible(reference).strip()
    if _NUMBER.fullmatch(text.rstrip(".%").strip(_DECORATION)):
        return final_number(reference) is not None
    if not (_TAG.search(text) or _BOX.search(text)):
        text = text.rpartition("\n")[2]
    if not (stated := _stated(_marked(text) or "")):
        return False
    before, after = stated.string[: stated.start()], stated.string[stated.end() :]
    is_title = re.match(r"[.):]? +[A-Z][a-z]|[.):] +\w|[a-z]|[:.]\d", after)
    return not before.strip(_DECORATION) and not is_title and _value(stated) is not None


def _visible(text: str) -> str:
    """The text without its reasoning, whose `<think>` may be in the prompt, in ASCII digits."""
    text = _REASONING.sub("\n", text).rpartition("</think>")[2]
    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)
    for pattern, plain in _SPELLINGS.items():
        text = re.sub(pattern, plain, text)
    return _HEADING_NUMBER.sub("", text)


def _marked(text: str) -> str | None:
    """What the last tag holds, or else the last box or `####`. A tag may hold one of those."""
    tags = _TAG.findall(text) or _OPEN_TAG.findall(text)
    text = tags[-1] if tags else text
    if marks := [*_BOX.finditer(text), *_HASHES.finditer(text)]:
        return max(marks, key=lambda mark: mark.start())[1]
    return text if tags else None


def _stated(answer: str) -> re.Match[str] | None:
    """The number that an answer states: 18 in `18 dollars in 2 days` and in `9 * 2 = 18`."""
    answer = answer.strip()
    opening = _ASIDE.sub("", answer)
    if "=" not in opening and _NUMBER.match(opening.lstrip(_DECORATION)):
        answer = answer.partition("=")[0]
    elif re.search(r"=[^=]{,40}\bor\b[^=]{,20}=", answer):
        return None
    for side in reversed(answer.split("=")):
        if not (number := _NUMBER.search(side)):
            continue
        if _ANOTHER.match(side, number.end()):
            return None
        is_term = _TERM_BEFORE.match(side, number.end()) or _TERM_AFTER.search(
            side, 0, number.start()
        )
        if not is_term:
            return number
    return None


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > _MAX_DIGITS:
        return None
    value = Fraction(number["value"].replace(",", "")) / int(number["denominator"] or 1)
    value += int(number["whole"] or 0)
    return -value if number["minus"] else value
