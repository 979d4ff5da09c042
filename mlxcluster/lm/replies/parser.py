"""A reply's text to reasoning, content and calls, as it is written.

transformers' and mlx-lm's parsers give a call only once it is over, and need a description for
each model that few ship. The tests use transformers' as an oracle.
"""

import json
from typing import Any, Literal, TypeAlias

import regex

from mlxcluster.lm.replies.formats import CDATA, CallFormat, Pairs, ReplyFormat
from mlxcluster.lm.replies.patterns import patterns_for
from mlxcluster.lm.replies.pieces import Call, Kind, Piece
from mlxcluster.lm.replies.scanner import Malformed, Reading, Scanner, escaped, read_value
from mlxcluster.lm.replies.schemas import Schema, properties_of, type_name, types_of

# Where the prompt leaves the model: before its turn, or in the middle of one of its parts.
Start: TypeAlias = Literal["turn", "reasoning", "content"]

_NEWLINES = regex.compile(r"\n*")
_BRACKET_NEXT = regex.compile(r"\s*(?=[{(])")
_MEMBER = regex.compile(r'\s*[{,]\s*"(?P<key>\w+)"\s*:')
_OBJECT_END = regex.compile(r"\s*\}")
_CDATA = regex.compile(regex.escape(CDATA))
_ARGUMENT_KEYS = ("arguments", "parameters", "args")


class ReplyParser:
    """No text is lost: a call that does not parse, or is cut off, comes back as content.

    `tools` has each tool's parameters by its name. Unless `parallel`, the reply `is_over` where a
    second call begins.
    """

    def __init__(
        self,
        format_: ReplyFormat,
        tools: dict[str, Schema],
        start: Start = "turn",
        *,
        parallel: bool = True,
    ) -> None:
        self.is_over = False
        self.markers = format_.markers  # The text must be spelled with these.
        self._calls = format_.calls if tools else None
        self._tools, self._parallel = tools, parallel
        self._patterns = patterns_for(format_.channels, self._calls)
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._has_called = False
        self._call, self._arguments = Call(""), ""  # The one that is being read.
        self._reading = self._read_reply(start)

    def feed(self, text: str, *, is_last: bool = False) -> list[Piece]:
        """The pieces that are now certain."""
        self._scanner.add(text, is_last=is_last)
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _add(self, kind: Kind, text: str, call: Call | None = None) -> None:
        if self._pieces and (self._pieces[-1].kind, self._pieces[-1].call) == (kind, call):
            text = self._pieces.pop().text + text
        self._pieces.append(Piece(kind, text, call))

    def _read_reply(self, start: Start) -> Reading[None]:
        scanner, patterns = self._scanner, self._patterns
        opens_reasoning = start != "content" and (yield from scanner.match(patterns.reasoning))
        if opens_reasoning or start == "reasoning":
            yield from self._read_reasoning()
        while not self.is_over:
            found = yield from scanner.until(patterns.content_end, self._add_content)
            if not found:
                return
            if found.groupdict().get("reasoning"):
                yield from self._read_reasoning()
            elif self._calls and found["call"] is not None:
                yield from self._read_calls(self._calls, found)

    def _add_content(self, text: str) -> None:
        self._add("content", text)

    def _read_reasoning(self) -> Reading[None]:
        scanner, end = self._scanner, self._patterns.reasoning_end
        yield from scanner.match(_NEWLINES)
        yield from scanner.until(end, lambda text: self._add("reasoning", text))
        yield from scanner.match(_NEWLINES)

    def _read_calls(self, calls: CallFormat, head: "regex.Match[str] | None") -> Reading[None]:
        scanner = self._scanner
        while head:
            if self._has_called and not self._parallel:
                self.is_over = True
                return
            start, groups = head.start(), head.groupdict()
            self._call, self._arguments = Call(groups.get("name") or ""), ""
            try:
                if calls.is_object:
                    last = yield from self._read_object(is_bare=groups.get("bare") is not None)
                elif calls.pairs and not calls.pairs.brackets:
                    last = yield from self._read_tags(calls.pairs)
                else:
                    yield from scanner.expect(_BRACKET_NEXT)
                    last = yield from read_value(scanner, self._add_arguments)
                if not isinstance(_loaded(self._arguments + last), dict):
                    raise Malformed
                head = yield from scanner.match(self._patterns.next_call)
                if not head:
                    yield from scanner.expect(self._patterns.closing)
            except Malformed:
                scanner.position = max(scanner.position, start + 1)
                self._add_content(scanner.text[start : scanner.position])
                return
            # Only now, so that what was streamed of a broken call is never valid JSON.
            self._add_arguments(last)
            self._call.is_whole = self._has_called = True

    def _add_arguments(self, text: str) -> None:
        self._arguments += text
        self._add("arguments", text, self._call)

    def _read_object(self, *, is_bare: bool) -> Reading[str]:
        """With no marker before it, an object is a call only if it names one of the tools."""
        scanner, call = self._scanner, self._call
        last: str | None = None
        late: Any = {}  # Arguments that come before the name, or as a string.
        while not (yield from scanner.match(_OBJECT_END)):
            key = (yield from scanner.expect(_MEMBER))["key"]
            is_arguments = key in _ARGUMENT_KEYS
            if last and (is_arguments or key == "name"):
                raise Malformed
            if is_arguments and call.name and (yield from scanner.match(_BRACKET_NEXT)):
                last = yield from read_value(scanner, self._add_arguments)
                continue
            value = yield from _read_whole(scanner)
            if is_arguments:
                late = _loaded(value) if isinstance(value, str) else value
            elif key == "name" and isinstance(value, str) and (value in self._tools or not is_bare):
                call.name = value
            elif key not in ("id", "type"):
                raise Malformed
        if not call.name:
            raise Malformed
        return last or json.dumps(late, ensure_ascii=False)

    def _read_tags(self, pairs: Pairs) -> Reading[str]:
        """Strings have no quotes here, so the tool's schema says what a value is."""
        scanner, patterns = self._scanner, self._patterns
        schema = self._tools.get(self._call.name, {})
        while found := (yield from scanner.match(patterns.key)):
            key = found["key"].strip()
            self._add_arguments(f'{", " if self._arguments else "{"}"{escaped(key)}": ')
            types = types_of(properties_of(schema).get(key), schema)
            if pairs.string != pairs.value:  # The tag itself says.
                types = {"string" if found["string"] else None}
            end = patterns.value_end
            if pairs.has_cdata and (yield from scanner.match(_CDATA)):
                end = patterns.cdata_end
            if types == {"string"}:
                self._add_arguments('"')
                ended = yield from scanner.until(end, self._add_string)
                last = '"'
            else:
                texts: list[str] = []
                ended = yield from scanner.until(end, texts.append)
                last = _typed("".join(texts), types)
            if not ended:
                raise Malformed
            self._add_arguments(last)
        yield from scanner.expect(patterns.tags_end)
        return "}" if self._arguments else "{}"

    def _add_string(self, text: str) -> None:
        self._add_arguments(escaped(text))


def _read_whole(scanner: Scanner) -> Reading[Any]:
    tokens: list[str] = []
    last = yield from read_value(scanner, tokens.append)
    return _loaded("".join(tokens) + last)


def _loaded(text: str) -> Any:
    try:
        _dumped(value := json.loads(text))
    except (ValueError, RecursionError):
        raise Malformed from None
    return value


def _dumped(value: Any) -> str:
    """Python reads infinities and lone surrogates, which no client could."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _typed(text: str, types: set[str | None]) -> str:
    """JSON for a value that may be a string. Templates print others as JSON or as Python does."""
    scanner = Scanner()
    scanner.add(text.strip(), is_last=True)
    try:
        next(_read_whole(scanner))
    except StopIteration as done:
        allowed = types | {"integer"} if "number" in types else types
        fits = "string" not in types or type_name(done.value) in allowed - {"string"}
        if fits and scanner.position == len(scanner.text):
            return _dumped(done.value)
    except Malformed:
        pass
    return _dumped(text)
