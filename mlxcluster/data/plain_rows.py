"""A fast path for indexing rows that need no normalizing, which is most rows.

It works a column at a time and builds no `Example`. Any row that it is unsure of is left to the
layout, and both paths must give the same index.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, compress, repeat
from typing import Any

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.index import ASSISTANT, DOCUMENT, ROLE_CODES, SYSTEM, USER, Transcripts
from mlxcluster.data.layouts import Layout
from mlxcluster.data.messages import ROLES
from mlxcluster.data.rows import fold

_OTHER = 255
_CODES = {name: ROLE_CODES[role] for name, role in ROLES.items() if name != "function_call"}
_STARTS_AS_TEXT = re.compile(r"\s*(?:[^\s\[]|\[\s*[^\s{])")

Columns = dict[str, list[Any]]
Group = tuple[Host, Transcripts]  # A mask of the batch's rows, and their transcripts.


def plain_rows(cells: Columns, layout: Layout) -> list[Group]:
    groups = _groups(cells, layout) if layout.has_plain_rows else ()
    return [(mask, group) for mask, group in groups if mask.any() and _is_clean(group.texts)]


def _groups(cells: Columns, layout: Layout) -> Iterator[Group]:
    if layout.document:
        yield _texts({DOCUMENT: cells[layout.document]}, _are_plain(cells[layout.document]))
    if layout.document or layout.template:
        return
    prompt = layout.prompts[0]
    cells = {name: column for name, column in cells.items() if name != layout.stray_text}
    if isinstance(cells[prompt][0], list):
        yield _chats(cells[prompt], _have_only(cells, [prompt]))
        return

    if layout.inputs and fold(prompt) == "instruction":
        inputs = cells.pop(layout.inputs[0])
        cells[prompt] = list(map(_with_input, cells[prompt], inputs))
    turns = {USER: prompt, ASSISTANT: layout.answers[0]} if layout.answers else {USER: prompt}
    shapes = [turns, {SYSTEM: layout.system} | turns] if layout.system else [turns]
    for shape in shapes:
        mask = _have_only(cells, shape.values())
        for name in shape.values():
            mask &= _are_plain(cells[name])
        yield _texts({role: cells[name] for role, name in shape.items()}, mask)


def _texts(turns: dict[int, list[Any]], mask: Host) -> Group:
    """Rows with one column for each turn. `turns` is keyed by role."""
    rows = compress(zip(*turns.values(), strict=True), mask.tolist())
    count, prompt_length = int(mask.sum()), len(turns.keys() - {ASSISTANT})
    transcripts = Transcripts(
        roles=np.tile(np.array(list(turns), np.uint8), count),
        texts=_line_feeds(chain.from_iterable(rows)),
        lengths=np.full(count, len(turns)),
        prompt_lengths=np.full(count, prompt_length),
        contexts=np.full(count, 0 if DOCUMENT in turns else prompt_length),
        has_reference=np.full(count, ASSISTANT in turns),
        has_answer=np.full(count, ASSISTANT in turns or DOCUMENT in turns),
    )
    if SYSTEM in turns:
        transcripts = replace(transcripts, split_texts=transcripts.texts[1 :: len(turns)])
    return mask, transcripts


def _chats(cells: list[Any], allowed: Host) -> Group:
    """Chats that end with an answer, and whose messages are only a role and some text."""
    chats = [cell if type(cell) is list and cell else [None] for cell in cells]
    messages = [m if type(m) is dict and len(m) == 2 else {} for m in chain.from_iterable(chats)]
    role_key, text_key = ("from", "value") if "from" in messages[0] else ("role", "content")
    names = map(str, map(dict.get, messages, repeat(role_key)))
    roles = np.fromiter(map(_CODES.get, names, repeat(_OTHER)), np.uint8)
    texts = list(map(dict.get, messages, repeat(text_key)))
    roles[~_are_plain(texts)] = _OTHER

    lengths = np.fromiter(map(len, chats), np.int64)
    starts = np.cumsum(lengths) - lengths
    mask = allowed & ~np.logical_or.reduceat(roles == _OTHER, starts)
    mask &= (roles[starts] != ASSISTANT) & (roles[starts + lengths - 1] == ASSISTANT)
    taken, count = np.repeat(mask, lengths), int(mask.sum())
    return mask, Transcripts(
        roles=roles[taken],
        texts=_line_feeds(compress(texts, taken.tolist())),
        lengths=lengths[mask],
        prompt_lengths=lengths[mask] - 1,
        contexts=np.full(count, 0),
        has_reference=np.full(count, True),
        has_answer=np.full(count, True),
    )


def _with_input(instruction: Any, given: Any) -> Any:
    """Alpaca's prompt, or None to leave the row to the layout."""
    if given is None or given == "":
        return instruction
    if type(instruction) is not str or type(given) is not str or given.isspace():
        return None
    is_plain = _STARTS_AS_TEXT.match(instruction) and not instruction.endswith("\r")
    return f"{instruction}\n\n{given}" if is_plain else None


def _have_only(cells: Columns, names: Iterable[str]) -> Host:
    """For each row, whether its other cells are empty."""
    mask = np.ones(len(next(iter(cells.values()))), bool)
    for name in cells.keys() - set(names):
        mask &= np.array([cell is None or cell == "" for cell in cells[name]])
    return mask


def _are_plain(cells: list[Any]) -> Host:
    """For each cell, whether it is text that is neither blank nor a printed chat."""
    starts = [cell[:1] if type(cell) is str else "" for cell in cells]
    # A quick test, which decides most cells.
    are_plain = np.fromiter(map(str.isalnum, starts), bool)
    for position in np.flatnonzero(~are_plain).tolist():
        are_plain[position] = bool(starts[position] and _STARTS_AS_TEXT.match(cells[position]))
    return are_plain


def _line_feeds(texts: Iterable[Any]) -> list[str]:
    return [text.replace("\r\n", "\n") if "\r" in text else text for text in texts]


def _is_clean(texts: list[str]) -> bool:
    """Whether no text holds half of a surrogate pair."""
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        return False
    return True
