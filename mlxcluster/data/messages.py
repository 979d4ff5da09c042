"""Chats and tools in any common dialect, normalized to the OpenAI format that templates expect."""

import json
import re
from typing import Any, TypeAlias

from mlxcluster.data.printed import parse_printed
from mlxcluster.data.rows import fold, is_blank

Message: TypeAlias = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_BODY_KEYS = {"content", "tool_calls", "function_call"}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_KEYS = {"role", "from", "value", *_BODY_KEYS, *_REASONING_KEYS}
_TEXT_PARTS = ("text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "reasoning")
_PART_KEYS = {"type", "text", *_THINKING_PARTS, "signature", "annotations", "cache_control"}
_OTHER_PART = re.compile(r"(input_)?(image|audio|video|file|document)(_url)?|tool_(use|result)")
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["']""")
_STARTS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_NAMES_A_ROLE = re.compile(r"""["'](role|from)["']\s*:""", re.IGNORECASE)
_EXAMPLE = '[{"role": "user", "content": "..."}]'
NOT_A_PROMPT = f"a prompt must be text, or a list of messages such as {_EXAMPLE}"


class BadCell(ValueError):
    """A malformed cell. The caller, which knows the row, adds its location."""


def as_text(cell: Any) -> str:
    """Text stays as it is, but for CRLF. An object or a list becomes its whole JSON."""
    if isinstance(cell, bytes):
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            raise BadCell("a cell holds binary data, not text. Check the columns") from None
    elif isinstance(cell, dict | list | bool):
        cell = json.dumps(cell, ensure_ascii=False, default=str)
    elif is_blank(cell) and not isinstance(cell, str):
        return ""
    # A JSON escape can leave half of a surrogate pair, which no tokenizer accepts.
    return str(cell).replace("\r\n", "\n").encode(errors="replace").decode()


def find_chat(cell: Any, *, expected: bool = False) -> list[Any] | None:
    """The messages that a cell holds, as it has them, or None if it is not a chat."""
    if isinstance(cell, str):
        if not _LIST_OF_OBJECTS.match(cell) or not (expected or _NAMES_A_ROLE.search(cell)):
            return None
        text, cell = cell, parse_printed(cell)
        if cell is None and (expected or _STARTS_A_CHAT.match(text)):
            raise BadCell(f"a chat is cut short or damaged. Write it as JSON, like {_EXAMPLE}")
    if _is_message(cell):
        return [cell]
    if isinstance(cell, list) and (expected or any(map(_is_message, cell))):
        return cell
    return None


def read_chat(chat: list[Any], *, padded: bool) -> list[Message]:
    return [_read_message(message, padded) for message in chat]


def is_padded(chat: list[Any]) -> bool:
    """Whether Arrow gave every object the keys of all the others, with null for those it lacked.

    That shows in messages that can call no tool. Without it, a null argument is the user's own.
    """
    return any(
        isinstance(message, dict)
        and message.get("role") == "user"
        and any(message.get(key, "absent") is None for key in ("tool_calls", "function_call"))
        for message in chat
    )


def read_prompt(cell: Any) -> str:
    """The text of a prompt that is not a chat."""
    if isinstance(cell, list) and _are_parts(cell, "user"):
        return _join_parts(cell)[0]
    if isinstance(cell, list | dict):
        raise BadCell(NOT_A_PROMPT)
    return as_text(cell)


def read_answer(cell: Any, *, padded: bool) -> list[Message]:
    """A completion as messages: none if it is blank."""
    if chat := find_chat(cell):
        return read_chat(chat, padded=padded)
    if is_blank(cell) and cell != []:
        return []
    is_parts = isinstance(cell, list) and any(map(_is_bare_text_part, cell))
    answer = {"role": "assistant", "content": cell if is_parts else as_text(cell)}
    return [_read_message(answer, padded=False)]


def read_tools(cell: Any, *, padded: bool) -> list[dict[str, Any]] | None:
    if is_blank(cell):
        return None
    tools = _objects(cell)
    if tools is None:
        raise BadCell(
            "the tools must be a list of JSON schemas. If the column means something else, "
            "rename it"
        )
    # In a schema, only a default can be null on purpose.
    tools = _without_nulls(tools, keep=() if padded else ("default", "const"))
    return [_in_envelope(tool) for tool in tools] or None


def said(message: Message) -> str:
    """A message's content, then its tool calls as JSON."""
    calls = [as_text(call["function"]) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message["content"], *calls]))


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {fold(str(key)) for key in value}
    is_sharegpt = {"from", "value"} <= keys and str(value.get("from")).lower() in ROLES
    return is_sharegpt or ("role" in keys and bool(keys & _BODY_KEYS))


def _read_message(given: Any, padded: bool) -> Message:
    items = given.items() if isinstance(given, dict) else ()
    cells = {fold(str(k)) if fold(str(k)) in _KNOWN_KEYS else k: value for k, value in items}
    rest = {key: value for key, value in cells.items() if value is not None}
    spelled = rest.pop("role" if "role" in rest else "from", None)
    if spelled is None or not cells.keys() & (_KNOWN_KEYS - {"role", "from"}):
        raise BadCell(NOT_A_PROMPT)
    role = fold(str(spelled))
    if role not in ROLES:
        raise BadCell(f"the role {spelled!r} is unknown. Use system, user, assistant or tool")

    content = rest.pop("content" if "content" in rest else "value", None)
    calls = rest.pop("tool_calls", None) or rest.pop("function_call", None)
    if role == "function_call":  # ShareGPT's turn whose value is the call.
        content, calls = None, content
    thought = ""
    if isinstance(content, list) and (_are_parts(content, ROLES[role]) or (calls and not content)):
        content, thought = _join_parts(content)
    thoughts = [as_text(rest.pop(key)) for key in _REASONING_KEYS if key in rest]

    message: Message = {"role": ROLES[role], "content": as_text(content)}
    if reasoning := "\n".join(dict.fromkeys(filter(None, [*thoughts, thought]))):
        message["reasoning_content"] = reasoning
    if not is_blank(calls) and (read := _read_calls(calls, padded)):
        message["tool_calls"] = read
    return message | _without_nulls(rest) if rest else message


def _are_parts(content: list[Any], role: str) -> bool:
    """Whether a list is content parts, rather than data, as a tool's result often is."""
    may_be_data = role in ("assistant", "tool")

    def is_part(item: Any) -> bool:
        keys = _without_nulls(item).keys() if isinstance(item, dict) else set()
        if "type" not in keys:
            return keys == {"text"} and not may_be_data
        if item["type"] in (*_TEXT_PARTS, *_THINKING_PARTS):
            return keys <= _PART_KEYS or not may_be_data
        return role != "tool" and bool(_OTHER_PART.fullmatch(str(item["type"])))

    return any(map(is_part, content)) if content else not may_be_data


def _is_bare_text_part(item: Any) -> bool:
    keys = _without_nulls(item).keys() if isinstance(item, dict) else ()
    return keys == {"type", "text"} and item["type"] in _TEXT_PARTS


def _join_parts(parts: list[Any]) -> tuple[str, str]:
    """The text and the reasoning of content parts."""
    text, reasoning = "", ""
    for given in parts:
        part = _without_nulls(given) if isinstance(given, dict) else {"text": given}
        kind = part.get("type") or next(iter(part), "text")
        if kind in _TEXT_PARTS and "text" in part:
            text += as_text(part["text"])
        elif kind in _THINKING_PARTS:
            reasoning += as_text(part.get(kind, part.get("text")))
        else:
            raise BadCell(f"a message has a part of type {kind!r} with no text. Remove the part")
    return text, reasoning


def _read_calls(cell: Any, padded: bool) -> list[dict[str, Any]]:
    calls = _objects(cell)
    if calls is None:
        raise BadCell('a tool call must be an object such as {"name": "...", "arguments": {}}')
    return [_read_call(call, padded) for call in calls]


def _read_call(given: dict[str, Any], padded: bool) -> dict[str, Any]:
    call = _in_envelope({key: value for key, value in given.items() if value is not None})
    function = call.get("function")
    if not isinstance(function, dict) or not function.get("name"):
        raise BadCell("a tool call names no function. Give it a name")
    arguments = function.get("arguments")
    if is_blank(arguments):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = _parse_arguments(arguments)
    elif padded:
        arguments = _without_nulls(arguments)
    return call | {"function": _without_nulls(function) | {"arguments": arguments}}


def _parse_arguments(text: str) -> Any:
    try:
        parsed = json.loads(text, strict=False)
    except ValueError:
        return text
    return parsed if isinstance(parsed, dict) else text


def _objects(cell: Any) -> list[dict[str, Any]] | None:
    """One object or a list of them, where the list or each of them may be printed as text."""
    value = parse_printed(cell) if isinstance(cell, str) else cell
    items = value if isinstance(value, list) else [value]
    items = [parse_printed(item) if isinstance(item, str) else item for item in items]
    return items if all(isinstance(item, dict) for item in items) else None


def _in_envelope(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call, wrapped in `function`. Key order is kept, since templates print it."""
    if "function" in tool:
        return tool if "type" in tool else {"type": "function"} | tool
    if "name" not in tool:
        return tool
    outer = {key: tool[key] for key in ("id", "type") if key in tool}
    inner = {key: value for key, value in tool.items() if key not in outer}
    return outer | {"type": "function", "function": inner}


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item, keep) for item in value]
    if isinstance(value, dict):
        return {k: _without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}
    return value
