"""A format's markers as regular expressions, which allow for the ways that models stray from it."""

import functools
from collections.abc import Iterable

import regex

from mlxcluster.lm.replies.formats import CDATA_END, ID, NAME, UNIT, CallFormat, Channels, Pairs

TOOL_NAME = r"[\w.-]+"
BARE_OBJECT = r'\{\s*"(?:name|type)"'
# Bounded, so that a long run of white space is neither held back nor searched again and again.
_SPACE = r"\s{0,16}"
_NOTHING = "(?!)"


class Patterns:
    """`calls` is None for a reply in which none are looked for."""

    def __init__(self, channels: Channels, calls: CallFormat | None) -> None:
        # These span several tokens, and the reply may be cut off among them.
        has_headers = bool(channels.content)
        reasoning = _loose(channels.reasoning, may_break_off=has_headers)
        reasoning_end = _loose(channels.reasoning_end, may_break_off=has_headers)
        self.reasoning = regex.compile(_SPACE + reasoning)
        self.reasoning_end = regex.compile(rf"\n?{reasoning_end}")

        marks = [f"(?P<call>{_SPACE}{_first_call(calls)})"] if calls else []
        if has_headers:
            headers = [_loose(header, may_break_off=True) for header in channels.content]
            marks += [f"(?P<reasoning> ?{reasoning})", f" ?{_any([*headers, reasoning_end])}"]
        self.content_end = regex.compile(_any(marks))
        if calls:
            self._add_calls(calls)

    def _add_calls(self, calls: CallFormat) -> None:
        between = _NOTHING if calls.between is None else _loose(calls.between)
        self.next_call = regex.compile(rf"{_SPACE}{between}{_SPACE}{_head(calls)}")
        closing = _loose(calls.closing, may_break_off=True)
        self.closing = regex.compile(rf"{_SPACE}(?:{closing}|\Z){_SPACE}")
        if calls.pairs and not calls.pairs.brackets:
            self._add_tags(calls.pairs, first_end=_units(calls.closing)[:1])

    def _add_tags(self, pairs: Pairs, first_end: list[str]) -> None:
        """One line feed at either end of a value belongs to the tags, and all else to the value."""

        def opening(text: str) -> str:
            return _loose(text) + r"\n?" * text.endswith("\n")

        key, end = _loose(pairs.key), _any(first_end or [r"\Z"])
        value = f"(?P<string>{opening(pairs.string)})|{opening(pairs.value)}"
        self.key = regex.compile(rf'{_SPACE}{key}(?P<key>[^<>"\n]+)(?:{value})')
        newline = r"\n?" * pairs.value_end.startswith("\n")
        more = f"(?={_SPACE}(?:{key}|{end}))"  # So a value may hold its own closing tag.
        self.value_end = regex.compile(newline + _loose(pairs.value_end) + more)
        self.cdata_end = regex.compile(regex.escape(CDATA_END) + _SPACE + self.value_end.pattern)
        self.tags_end = regex.compile(rf"(?={_SPACE}{end})")


@functools.cache
def patterns_for(channels: Channels, calls: CallFormat | None) -> Patterns:
    return Patterns(channels, calls)


def _first_call(calls: CallFormat) -> str:
    return _any(
        rf"{_loose(opening)}{_SPACE}{_head(calls)}" if opening else f"(?P<bare>(?={BARE_OBJECT}))"
        for opening in calls.openings
    )


def _head(calls: CallFormat) -> str:
    """An object's keys may come in any order, so the parser reads those."""
    if calls.is_object:
        return r"(?=\{)"
    heads = _any(_loose(head) for head in calls.heads)
    return heads.replace(NAME, f"(?P<name>{TOOL_NAME}+)").replace(ID, r"\w+")


def _loose(text: str, *, may_break_off: bool = False) -> str:
    """With any white space between its units."""
    units = _units(text)
    if may_break_off:
        units[1:] = [rf"(?:{unit}|\Z)" for unit in units[1:]]
    return _SPACE.join(units)


def _units(text: str) -> list[str]:
    return [regex.escape(unit) for unit in UNIT.findall(text) if not unit.isspace()]


def _any(patterns: Iterable[str]) -> str:
    return f"(?:{'|'.join(patterns) or _NOTHING})"
