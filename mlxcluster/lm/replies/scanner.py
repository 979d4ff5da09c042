"""Reading text that is still being written.

A reader is a generator that yields whenever it needs more text. So a parser is written as if it
had the whole reply, and still looks at each character about once.
"""

import functools
import json
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

from mlxcluster.lm.replies.formats import GEMMA_QUOTE

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str], None]
Pattern: TypeAlias = "regex.Pattern[str]"
Found: TypeAlias = "regex.Match[str] | None"

_TOKEN = regex.compile(
    r"""(?P<quote>["']|<\|"\|>)|(?P<word>[^\s"'<>,:=()\[\]{}]+)|\s+|[,:()\[\]{}]"""
)
_COLON = regex.compile(r"\s*[:=]")
_NUMBER = regex.compile(r"-?\d[\d.eE+-]*")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_IN_STRING = {
    '"': regex.compile(r'"|\\.', regex.DOTALL),
    "'": regex.compile(r"'|\\.", regex.DOTALL),
    GEMMA_QUOTE: regex.compile(regex.escape(GEMMA_QUOTE)),
}


class Malformed(Exception):
    """The text does not go on as it should, or ends too soon."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self._is_open = True

    def add(self, text: str, *, is_last: bool) -> None:
        self.text += text
        self._is_open = not is_last

    def match(self, pattern: Pattern) -> Reading[Found]:
        """Read past the pattern, if it comes next."""
        while True:
            found = self._for_now(pattern).match(self.text, self.position, partial=self._is_open)
            if not found:
                return None
            if not found.partial:
                self.position = found.end()
                return found
            yield

    def expect(self, pattern: Pattern) -> Reading["regex.Match[str]"]:
        if found := (yield from self.match(pattern)):
            return found
        raise Malformed

    def until(self, pattern: Pattern, sink: Sink) -> Reading[Found]:
        """Read past the pattern, or to the end. `sink` gets the text before it, once certain."""
        while True:
            found = self._for_now(pattern).search(self.text, self.position, partial=self._is_open)
            start = found.start() if found else len(self.text)
            if start > self.position:
                sink(self.text[self.position : start])
                self.position = start
            if found and not found.partial:
                self.position = found.end()
                return found
            if not self._is_open:
                return None
            yield

    def _for_now(self, pattern: Pattern) -> Pattern:
        return _with_text_after(pattern) if self._is_open else pattern


@functools.cache
def _with_text_after(pattern: Pattern) -> Pattern:
    """A match that reaches the end of the text so far may still grow, so it counts as partial."""
    return regex.compile(rf"(?>{pattern.pattern})(?=[\s\S])", pattern.flags)


def read_value(scanner: Scanner, sink: Sink) -> Reading[str]:
    """Translate a value in JSON, Python's or Gemma's notation into JSON.

    `sink` gets all but the last token, which is returned, so that a caller can withhold it.
    Outermost parentheses hold keyword arguments, and become an object.
    """
    depth, after_value = 0, False
    while True:
        found = yield from scanner.expect(_TOKEN)
        token = found[0]
        if token.isspace():
            if depth:
                sink(token)
            continue
        if after_value != (token in ",:") and token not in ")]}":
            raise Malformed
        if found["quote"]:
            yield from _read_string(scanner, token, sink)
            token = '"'
        elif found["word"] and depth and (yield from scanner.match(_COLON)):
            token = f'"{escaped(token)}":'
        elif found["word"]:
            token = _CONSTANTS.get(token, token)
            if token not in _CONSTANTS.values() and not _NUMBER.fullmatch(token):
                raise Malformed
        elif token in "([{":
            depth += 1
            token = token.replace("(", "{" if depth == 1 else "[")
        elif token in ")]}":
            depth -= 1
            token = token.replace(")", "]" if depth else "}")
        if depth <= 0:
            return token
        sink(token)
        after_value = token[-1] not in "[{,:"


def _read_string(scanner: Scanner, quote: str, sink: Sink) -> Reading[None]:
    sink('"')
    while found := (yield from scanner.until(_IN_STRING[quote], lambda text: sink(escaped(text)))):
        if found[0] == quote:
            return
        # As in Python, a backslash that begins no escape stands for itself.
        sink(found[0] if found[0][1] in '"\\/bfnrtu' else escaped(found[0].replace("\\'", "'")))
    raise Malformed


def escaped(text: str) -> str:
    """As it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]
