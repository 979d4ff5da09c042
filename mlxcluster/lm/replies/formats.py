"""How a model marks its reasoning and writes its tool calls, found from its chat template.

The template is given two calls, and what it writes around their names and values is the format.
So a template needs no entry here unless its models also write what it does not show.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from mlxcluster.lm.replies.pieces import tool_call
from mlxcluster.lm.template import ANCHOR, END_THINK, THINK, Message, Template, TemplateError
from mlxcluster.lm.tokenizer import Tokenizer

# Placeholders in a format's text.
NAME, ID = "zqnameqz", "zqid0001z"
# A tag, a word, or any other character.
UNIT = re.compile(r"<[^<>\n]*>|\[/?[A-Z_]+\]|\w+|[\s\S]")
GEMMA_QUOTE = '<|"|>'
CDATA, CDATA_END = "<![CDATA[", "]]>"

_PROPERTIES = {
    "zqa": {"type": "string", "description": "."},
    "zqb": {"type": "integer", "description": "."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["zqa"]}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": NAME, "description": ".", "parameters": _PARAMETERS}}
]
SAMPLE_CALL = tool_call(ID, NAME, {"zqa": "zqc", "zqb": 7777})
_QUESTION: Message = {"role": "user", "content": ANCHOR}


class Channels(NamedTuple):
    """The markers around reasoning."""

    reasoning: str
    reasoning_end: str
    gap: str = ""  # After each of the two, when there is nothing between them.
    content: tuple[str, ...] = ()  # Some models open their content with one of these.


_THINK_TAGS = Channels(THINK, END_THINK, gap="\n\n")
_HARMONY = Channels(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    content=("<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
)
# A table, since many templates never write the reasoning that their models do.
_CHANNELS = (
    _HARMONY,
    Channels(" to=self<|message|>", "<|eom|><|start|>assistant", content=(" to=user<|message|>",)),
    Channels("<|channel>thought", "<channel|>"),
    Channels("[THINK]", "[/THINK]"),
    _THINK_TAGS,
)


class Pairs(NamedTuple):
    """Arguments that are not JSON: the text around each key and value."""

    key: str  # Before a key.
    value: str  # Between it and its value.
    value_end: str = ""
    string: str = ""  # In place of those two around a string, if strings are written unescaped.
    string_end: str = ""
    comma: str = ""
    brackets: str = ""  # Around them all. Without any, the pairs are tags.
    has_cdata: bool = False  # A string may be in XML's CDATA section.


GEMMA = Pairs("", ":", "", f":{GEMMA_QUOTE}", GEMMA_QUOTE, comma=",", brackets="{}")
_PYTHON = Pairs("", "=", comma=", ", brackets="()")
_SAMPLE_ARGUMENTS = re.compile(
    r"""(?P<json>\{\s*"zqa":\s*"zqc",\s*"zqb":\s*7777\s*\})"""
    r"""|(?P<python>\(zqa=["']zqc["'], ?zqb=7777\))"""
    r"""|(?P<gemma>\{zqa:<\|"\|>zqc<\|"\|>,zqb:7777\})"""
    r"""|(?P<key><[^<]*)zqa(?P<string>.+?)zqc(?P<end>.+?)(?P=key)zqb(?P<value>.+?)7777(?P=end)""",
    re.DOTALL,
)
_OBJECT_HEAD = re.compile(rf'\{{\s*"name":\s*"{NAME}",\s*"\w+":\s*$')


class CallFormat(NamedTuple):
    """A turn's calls are: opening, head, arguments, (between, head, arguments)..., closing."""

    openings: tuple[str, ...]
    heads: tuple[str, ...]  # Each holds NAME.
    pairs: Pairs | None  # None for JSON.
    between: str | None  # None if a turn has one call.
    closing: str
    is_object: bool = False  # The head opens a JSON object, which closes after the arguments.


class ReplyFormat(NamedTuple):
    channels: Channels
    reasons: bool  # Whether the template knows of reasoning. Any model may write think tags.
    calls: CallFormat | None
    markers: frozenset[int]  # The added tokens in all of that, which a parser has to see.


def find_format(template: Template, tokenizer: Tokenizer) -> ReplyFormat:
    named = (x for x in _CHANNELS if template.holds(x.reasoning) or template.holds(x.reasoning_end))
    known = next(named, None)
    channels = known or _THINK_TAGS
    end_marks = [tokenizer.show([token]) for token in tokenizer.stop_tokens]
    calls = _find_calls(template, channels, end_marks)
    if calls:
        calls = _with_variants(calls, channels, template)
    units = {unit for text in _texts((channels, calls)) for unit in UNIT.findall(text)}
    markers = frozenset(id_ for text, id_ in tokenizer.added_tokens.items() if text in units)
    return ReplyFormat(channels, known is not None, calls, markers)


def _texts(value: object) -> list[str]:
    """All the strings in nested tuples."""
    if isinstance(value, tuple):
        return [text for item in value for text in _texts(item)]
    return [value] if isinstance(value, str) else []


def _find_calls(
    template: Template, channels: Channels, end_marks: Collection[str]
) -> CallFormat | None:
    def turn(content: str, calls: int) -> str:
        answer: Message = {"role": "assistant", "content": content}
        if calls:
            answer["tool_calls"] = [SAMPLE_CALL] * calls
        try:
            text = template.render([_QUESTION, answer], SAMPLE_TOOLS, to_answer=False)
        except TemplateError:
            return ""
        return text.rpartition(ANCHOR)[2]

    turn_start = turn("zqcontentqz", 0).partition(next(iter(channels.content), "zqcontentqz"))[0]
    text = _after_common_start(turn("", 2) or turn("", 1), turn_start + "\0")
    text = text.rpartition(channels.reasoning_end)[2] if channels.gap else text
    for mark in end_marks:
        text = text.partition(mark)[0]
    found = list(_SAMPLE_ARGUMENTS.finditer(text))
    if not found or NAME not in (start := text[: found[0].start()].lstrip("\n")):
        return None

    in_object = _OBJECT_HEAD.search(start)
    head = in_object[0] if in_object else start[start.index(NAME) :]
    between = text[found[0].end() : found[1].start()].removesuffix(head) if found[1:] else None
    closing = text[found[-1].end() :].rstrip()
    if in_object:
        between, closing = between and between.partition("}")[2], closing.partition("}")[2]
    opening = start.removesuffix(head)
    if not (opening or in_object) or NAME in opening:  # Nothing would tell a call from content.
        return None
    return CallFormat((opening,), (head,), _pairs(found[0]), between, closing, bool(in_object))


def _after_common_start(text: str, other: str) -> str:
    units = zip(UNIT.finditer(text), UNIT.findall(other), strict=False)
    return text[next((ours.start() for ours, theirs in units if ours[0] != theirs), 0) :]


def _pairs(found: re.Match[str]) -> Pairs | None:
    if found["key"]:
        return Pairs(found["key"], found["value"], found["end"], found["string"], found["end"])
    return GEMMA if found["gemma"] else _PYTHON if found["python"] else None


def _with_variants(calls: CallFormat, channels: Channels, template: Template) -> CallFormat:
    """What gpt-oss, Llama, MiniCPM and Mistral write, beside what their templates did here."""
    if calls.pairs and template.holds(CDATA):
        return calls._replace(pairs=calls.pairs._replace(has_cdata=True))
    if channels is _HARMONY:
        openings = [f"<|channel|>{name} to=functions." for name in ("commentary", "analysis")]
        heads = [
            f"{NAME}{channel}{kind}<|message|>"
            for channel in ("", "<|channel|>commentary")
            for kind in (" <|constrain|>json", " json", "")
        ]
        return calls._replace(openings=(*calls.openings, *openings), heads=tuple(heads))
    if calls.openings == ("",) and template.holds("<|start_header_id|>"):
        return calls._replace(openings=("", "<|python_tag|>"))
    [head] = calls.heads
    return calls._replace(heads=tuple(dict.fromkeys([head.replace(f"[CALL_ID]{ID}", ""), head])))
