"""A reply is a stream of pieces: of its reasoning, its content and its calls' arguments."""

import itertools
import json
import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from mlxcluster.lm.template import REASONING, Message

Kind: TypeAlias = Literal["reasoning", "content", "arguments"]


def _new_id() -> str:
    """Nine letters, since Mistral's templates take no other length."""
    return "".join(secrets.choice(string.ascii_letters) for _ in range(9))


@dataclass(eq=False)
class Call:
    """One that never becomes whole is followed by its own text, as content."""

    name: str
    id: str = field(default_factory=_new_id)
    is_whole: bool = False


class Piece(NamedTuple):
    kind: Kind
    text: str  # A call's pieces add up to a JSON object, whatever form the model writes.
    call: Call | None = None


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """A finished reply with neighbouring pieces joined, and without the calls that broke off."""
    kept = (piece for piece in pieces if not piece.call or piece.call.is_whole)
    runs = itertools.groupby(kept, key=lambda piece: (piece.kind, piece.call))
    return [Piece(kind, "".join(piece.text for piece in run), call) for (kind, call), run in runs]


def text_of(pieces: Iterable[Piece], kind: Kind) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def as_message(pieces: Iterable[Piece]) -> Message:
    """A finished reply as the next message of its chat."""
    parts = merged(pieces)
    message: Message = {"role": "assistant", "content": text_of(parts, "content")}
    if reasoning := text_of(parts, "reasoning"):
        message[REASONING] = reasoning
    calls = [tool_call(call.id, call.name, json.loads(text)) for _, text, call in parts if call]
    return message | {"tool_calls": calls} if calls else message


def tool_call(id_: str, name: str, arguments: object) -> Message:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
