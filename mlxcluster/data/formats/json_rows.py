"""JSON Lines, a list of objects, or such a list under a key: whichever the file holds."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlxcluster.data.batches import BATCH_BYTES, JsonBatch, Origin, ReadOptions
from mlxcluster.data.formats.window import Window, open_window
from mlxcluster.data.rows import find_column
from mlxcluster.errors import InputError, first_line
from mlxcluster.text import format_suffix

_GAP = re.compile(r"[\s\ufeff]*")
_DECODE = json.JSONDecoder(strict=False).raw_decode
# A value or an error this near the window's end may be due to the window cutting the text.
_MARGIN_CHARS = 16

Item = tuple[int, Any, str]  # A row's number, its value and its text.


def read(path: Path, options: ReadOptions) -> Iterator[JsonBatch]:
    key = _table_key(path, options)
    lines, rows = Origin(f"{path}, line", is_json=True), Origin(f"{path}, row", is_json=True)
    with open_window(path, options.encoding) as window:
        if key is not None:
            for name in _members(window):
                if name == key:
                    yield from _batches(rows, _items(window))
                else:
                    _skip(window)
        elif _peek(window) == "[":
            yield from _batches(rows, _items(window))
            if _peek(window):
                raise _syntax_error(window, "More follows the list of rows", window.start)
        else:
            while _peek(window):
                if batch := _whole_lines(window, lines):
                    yield batch
                else:
                    yield from _batches(lines, _values_in_window(window))


def _table_key(path: Path, options: ReadOptions) -> str | None:
    """The key of the list of rows, if the file is one object that wraps it."""
    tables: dict[str, set[str]] = {}  # Each list's columns, by its key.
    is_row_like = False
    with open_window(path, options.encoding) as window:
        if _peek(window) != "{":
            return None
        try:
            for name in _members(window):
                is_row_like = is_row_like or bool(find_column(options.expected, name))
                if is_row_like and format_suffix(path) != ".json":
                    return None
                if columns := _skip(window):
                    tables[name] = columns
        except InputError:
            if format_suffix(path) == ".json":
                raise
            return None  # It is reported when it is read as a row, at the line where it starts.
        if _peek(window):
            return None
    # The object is a row, and a list in it is its chat or parts, unless it has prompts.
    if is_row_like:
        prompts = [name for name in options.expected if name != "text"]
        tables = {k: v for k, v in tables.items() if any(find_column(v, x) for x in prompts)}
    if len(tables) > 1:
        raise InputError(
            f"{path} holds several tables ({', '.join(tables)}). "
            "Save them in one folder, as train.json, validation.json and test.json."
        )
    return next(iter(tables), None)


def _whole_lines(window: Window, origin: Origin) -> JsonBatch | None:
    """The fast path: each complete line in the window is exactly one object."""
    if not window.at_end and len(window.text) - window.start < BATCH_BYTES:
        window.extend()
    end = window.text.rfind("\n", window.start, window.start + 2 * BATCH_BYTES)
    if end < 0:
        return None
    texts = window.text[window.start : end].split("\n")
    try:
        objects, ends = zip(*map(_DECODE, texts), strict=True)
    except (ValueError, RecursionError):
        return None
    if ends != tuple(map(len, texts)) or set(map(type, objects)) != {dict} or not all(objects):
        return None
    numbers = range(window.line, window.line + len(texts))
    window.advance(end)
    return _batch(origin, numbers, objects, texts)


def _values_in_window(window: Window) -> Iterator[Item]:
    size = 0
    while size < BATCH_BYTES and _peek(window):
        line = window.line
        value, text = _value(window)
        size += len(text)
        yield line, value, text


def _batches(origin: Origin, items: Iterable[Item]) -> Iterator[JsonBatch]:
    held: list[Item] = []
    size = 0
    for number, value, text in items:
        if not isinstance(value, dict | None):
            raise InputError(
                f'{origin.place} {number}, must be an object such as {{"prompt": "..."}}.'
            )
        if value:
            held.append((number, value, text))
            size += len(text)
        if size >= BATCH_BYTES:
            yield _batch(origin, *zip(*held, strict=True))
            held, size = [], 0
    if held:
        yield _batch(origin, *zip(*held, strict=True))


def _batch(
    origin: Origin, numbers: Sequence[int], objects: Sequence[Any], texts: Sequence[str]
) -> JsonBatch:
    columns = list(dict.fromkeys(itertools.chain.from_iterable(objects)))
    return JsonBatch(origin, numbers, columns, objects, texts)


def _items(window: Window) -> Iterator[Item]:
    for number in _elements(window, "]"):
        yield number, *_value(window)


def _members(window: Window) -> Iterator[str]:
    """The keys of the object that starts here. The caller reads each one's value."""
    for _ in _elements(window, "}"):
        name, _text = _value(window)
        if not isinstance(name, str) or _peek(window) != ":":
            raise _syntax_error(window, "Expecting a quoted name and ':'", window.start)
        window.advance(window.start + 1)
        yield name


def _elements(window: Window, closer: str) -> Iterator[int]:
    """Stop before each element of the list or object that starts here, counting from 1."""
    _peek(window)
    window.advance(window.start + 1)
    for number in itertools.count(1):
        if _peek(window) == closer:
            break
        yield number
        if _peek(window) == closer:
            break
        if _peek(window) != ",":
            raise _syntax_error(window, f"Expecting ',' or '{closer}'", window.start)
        window.advance(window.start + 1)
    window.advance(window.start + 1)


def _skip(window: Window) -> set[str]:
    """Skip a value. If it is a list of objects, return their keys."""
    if _peek(window) != "[":
        _value(window)
        return set()
    keys: set[str] = set()
    is_table = True
    for _, value, _ in _items(window):
        is_table = is_table and isinstance(value, dict)
        keys.update(value if is_table else ())
    return keys if is_table else set()


def _peek(window: Window) -> str:
    """Move to the next character that is no white space. At the end of the file it is ''."""
    while True:
        gap = _GAP.match(window.text, window.start)
        window.advance(gap.end() if gap else window.start)
        if window.start < len(window.text) or window.at_end:
            return window.text[window.start : window.start + 1]
        window.extend()


def _value(window: Window) -> tuple[Any, str]:
    """The next value, and its text."""
    _peek(window)
    while True:
        safe_end = len(window.text) - _MARGIN_CHARS
        try:
            value, end = _DECODE(window.text, window.start)
        except json.JSONDecodeError as error:
            is_cut = error.pos > safe_end or error.msg.startswith("Unterminated string")
            if window.at_end or not is_cut:
                raise _syntax_error(window, error.msg, error.pos) from None
        except (RecursionError, ValueError) as error:
            where = f"{window.path}, line {window.line}"
            raise InputError(f"{where}, cannot be read: {first_line(error)}.") from None
        else:
            if window.at_end or end <= safe_end:
                text = window.text[window.start : end]
                window.advance(end)
                return value, text
        window.extend()


def _syntax_error(window: Window, reason: str, position: int) -> InputError:
    line = window.line
    # In JSON Lines, an unclosed row is only noticed on a later line.
    if format_suffix(window.path) == ".json":
        line += window.text.count("\n", window.start, position)
    near = window.text[max(window.start, position - 20) : position + 20]
    return InputError(f"{window.path}, line {line}, is not valid JSON: {reason}, near {near!r}.")
