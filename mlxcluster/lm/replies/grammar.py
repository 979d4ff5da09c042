"""The grammar of a whole reply, in llguidance's Lark: reasoning, and then content or calls."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from mlxcluster.errors import InputError
from mlxcluster.inference.json_schema import json_rule
from mlxcluster.lm.replies.formats import GEMMA, NAME, UNIT, CallFormat, Pairs, ReplyFormat
from mlxcluster.lm.replies.parser import Start
from mlxcluster.lm.replies.patterns import BARE_OBJECT
from mlxcluster.lm.replies.schemas import Schema, branches, properties_of, types_of

MAX_PARAMETERS = 128
_ANY = "/(?s:.*)/"
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_DEFINITIONS = ("$defs", "definitions")
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_OF_STRINGS = {"type", "const", "minLength", "maxLength", "pattern", "nullable"}


class Constraints(NamedTuple):
    """What a reply must be, beyond what the prompt asks for."""

    schema: Schema | None = None  # Of its content.
    must_call: bool = False
    only: frozenset[str] | None = None  # The tools that it may call, if not all.
    strict: frozenset[str] = frozenset()  # Those whose arguments must fit their schema.
    parallel: bool = True
    reasoning_tokens: int | None = None  # At most.

    @property
    def holds_calls(self) -> bool:
        return self.must_call or self.only is not None or bool(self.strict)


class ReplyGrammar:
    """`added` has the tokenizer's added tokens, of which only `is_special` ones are no text."""

    def __init__(
        self, format_: ReplyFormat, added: Mapping[str, int], is_special: Callable[[int], bool]
    ) -> None:
        self._format, self._added, self._is_special = format_, added, is_special
        self._rules: dict[str, str] = {}  # Each name by its body.

    def text(
        self, start: Start, may_reason: bool, tools: dict[str, Schema], wanted: Constraints
    ) -> str:
        body = self._answer(tools, wanted)
        if start == "reasoning":
            body = f"{self._reasoning(wanted.reasoning_tokens)} {body}"
        elif may_reason:
            opening = self._literal(self._format.channels.reasoning)
            body = rf"(/\n/? {opening} {self._reasoning(wanted.reasoning_tokens)})? {body}"
        rules = (f"{name}: {rule}" for rule, name in self._rules.items())
        return "\n".join([f"start: {body}", *rules])

    def _reasoning(self, most_tokens: int | None) -> str:
        end = self._format.channels.reasoning_end
        if most_tokens is None:
            return rf"{self._text_through(end)} /\n{{1,2}}/?"
        tag = UNIT.findall(end)[0]
        if tag not in self._added:
            raise InputError(f"This model has no token for {tag}, so its reasoning has no limit.")
        token, rest = self._added[tag], self._literal(end.removeprefix(tag))
        return rf"<[^{token}]>{{0,{most_tokens}}} <[{token}]> {rest} /\n{{1,2}}/?"

    def _answer(self, tools: dict[str, Schema], wanted: Constraints) -> str:
        calls, headers = self._format.calls, self._format.channels.content
        header = self._literal(headers[0]) if headers else ""
        content = wanted.schema is not None and f"{header} {self._json(wanted.schema)}"
        if not (content or wanted.holds_calls):
            return "<[*]>*"
        if not (calls and tools):
            return content or f"{header} {_ANY}"

        leads = [opening + calls.heads[0].partition(NAME)[0] for opening in calls.openings]
        rest = self._calls(calls, tools, wanted)
        at_once = f"{_any(map(self._literal, leads))} {rest}"
        if wanted.must_call:
            return at_once
        if content or header:
            return _any([content or f"{header} {_ANY}", at_once])
        tags = [json.dumps(UNIT.findall(x)[0]) if x else f"/{BARE_OBJECT}/" for x in calls.openings]
        text = _without(_ANY, _any(tags))
        before_calls = _any(self._literal(lead, after=text) for lead in leads)
        return _any([self._terminal(text), f"{before_calls} {rest}"])

    def _calls(self, calls: CallFormat, tools: dict[str, Schema], wanted: Constraints) -> str:
        """From the first call's name on."""
        options = []
        for name, parameters in tools.items():
            if wanted.only is not None and name not in wanted.only:
                continue
            is_held = wanted.must_call or name in wanted.strict
            schema = parameters if is_held else _types_only(parameters)
            heads = [head[head.index(NAME) :].replace(NAME, name) for head in calls.heads]
            arguments = self._arguments(calls.pairs, name, schema)
            options.append(f"{_any(map(self._literal, heads))} {arguments}")
        call = self._rule(_any(options) + ' "}"' * calls.is_object)
        closing = self._literal(calls.closing)
        if not wanted.parallel or calls.between is None:
            return f"{call} {closing}"
        between = self._literal(calls.between + calls.heads[0].partition(NAME)[0])
        return f"{call} ({between} {call})* {closing}"

    def _arguments(self, pairs: Pairs | None, name: str, schema: Schema) -> str:
        if not pairs:
            return self._json(schema | {"type": "object"})
        json_rule(schema)  # For its checks.
        _check_keywords(schema, _OF_OBJECTS, name)
        required = schema.get("required", [])
        if not (isinstance(required, list) and all(isinstance(key, str) for key in required)):
            raise InputError(f"The parameters of {name} must list the required ones by name.")
        properties = properties_of(schema)
        keys = [*properties, *(key for key in required if key not in properties)]
        if len(keys) > MAX_PARAMETERS:
            raise InputError(f"{name} may have at most {MAX_PARAMETERS} parameters.")
        if pairs is GEMMA:
            keys.sort(key=str.lower)  # As its template shows them.

        # The pairs from each key on, when that is the first to be written and when it is not.
        first, later = '""' if pairs.brackets else r"/\n/?", '""'
        comma = self._literal(pairs.comma)
        for key in reversed(keys):
            options = list(branches(properties.get(key), schema))
            if not options:
                raise InputError(f"No value fits the parameter {key} of {name}.")
            values = (self._value(pairs, name, option, schema) for option in options)
            pair = self._rule(f"{self._literal(pairs.key + key)} {_any(values)}")
            if key in required:
                first, later = self._rule(f"{pair} {later}"), self._rule(f"{comma} {pair} {later}")
            else:
                first = self._rule(f"{pair} {later} | {first}")
                later = self._rule(f"({comma} {pair})? {later}")
        return f"{self._literal(pairs.brackets[:1])} {first} {self._literal(pairs.brackets[1:])}"

    def _value(self, pairs: Pairs, name: str, schema: Schema, root: Schema) -> str:
        """Lists and objects are held to JSON, which the parser takes in every notation."""
        if pairs.string and schema.get("type") == "string":
            _check_keywords(schema, _OF_STRINGS, name)
            string = self._text_through(pairs.string_end, _string_pattern(schema))
            return f"{self._literal(pairs.string)} {string}"
        dumped = json.dumps(schema)
        if '"$ref": "#"' in dumped:
            raise InputError(f"This model's calls cannot hold {name}'s parameters inside another.")
        definitions = {x: root[x] for x in _DEFINITIONS if x in root and '"$ref"' in dumped}
        value = self._json(schema | definitions)
        if schema.get("type") == "boolean" and "const" not in schema:
            value = _any([value, '"True"', '"False"'])
        return f"{self._literal(pairs.value)} {value} {self._literal(pairs.value_end)}"

    def _text_through(self, marker: str, text: str = _ANY) -> str:
        tag = json.dumps(UNIT.findall(marker.strip())[0], ensure_ascii=False)
        return self._literal(marker, after=_without(text, tag))

    def _literal(self, text: str, after: str = "") -> str:
        """The lexer is greedy, so free text and the marker that it comes `after` are one lexeme."""
        symbols, plain = [], ""
        for unit in [*UNIT.findall(text), None]:
            token = self._added.get(unit or "")
            if unit and not (token is not None and self._is_special(token)):
                plain += unit
                continue
            quoted = json.dumps(plain, ensure_ascii=False) if plain else ""
            symbols.append(self._terminal(f"({after}) {quoted}") if after else quoted)
            symbols.append(f"<[{token}]>" if unit else "")
            plain = after = ""
        return " ".join(filter(None, symbols)) or '""'

    def _json(self, schema: Schema) -> str:
        return self._rule(json_rule(schema))

    def _rule(self, body: str) -> str:
        return self._rules.setdefault(body, f"rule_{len(self._rules)}")

    def _terminal(self, body: str) -> str:
        return self._rules.setdefault(body, f"TEXT_{len(self._rules)}")


def _any(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def _without(text: str, marker: str) -> str:
    return f"{text} & ~({_ANY} {marker} {_ANY})"


def _string_pattern(schema: Schema) -> str:
    if "const" in schema:
        return json.dumps(schema["const"], ensure_ascii=False)
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    pattern = schema.get("pattern", "")
    if not (isinstance(pattern, str) and re.fullmatch(r"\d+,\d*", f"{least},{most}")):
        raise InputError("A string's minLength and maxLength must be counts, and its pattern text.")
    sized = f"/(?s:.{{{least},{most}}})/"
    if not pattern:
        return sized
    # JSON Schema searches for a pattern, and llguidance matches all of the text.
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "(?s:.*)"
    inner = pattern[int(not before) : len(pattern) - int(not after)]
    inner = re.sub(r"\\.|[/\n]", lambda x: {"/": r"\/", "\n": r"\n"}.get(x[0], x[0]), inner)
    return f"{sized} & /{before}(?:{inner}){after}/"


def _types_only(schema: Schema) -> Schema:
    """For a tool that is not strict, in a reply that has a grammar for another reason."""

    def loose(parameter: Any) -> Schema:
        types = types_of(parameter, schema)
        return {} if None in types else {"type": sorted(map(str, types))}

    properties = {key: loose(value) for key, value in properties_of(schema).items()}
    return {"properties": properties, "required": schema.get("required", [])}


def _check_keywords(schema: Schema, known: set[str], name: str) -> None:
    if unknown := sorted(schema.keys() - known - _ANNOTATIONS):
        raise InputError(
            f"This model does not write its calls as JSON, and they cannot be held to "
            f"{unknown[0]!r} in the parameters of {name}. Remove that keyword."
        )
