"""A shortcut into the index for rows that need no normalising, which most rows are.

It takes a column at a time and builds no `Example`. Any row that it is unsure of is left to the
layout, and both ways must give the same index.
"""

import itertools
import re
from typing import Any

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.index import ASSISTANT, ROLE_CODES, USER, Transcripts
from mlxcluster.data.layouts import Layout
from mlxcluster.data.messages import ROLES

_OTHER = 255
_CODES = {name: ROLE_CODES[role] for name, role in ROLES.items() if name != "function_call"}
_STARTS_AS_TEXT = re.compile(r"\s*(?:[^\s\[]|\[\s*[^\s{])").match  # Not blank, nor a printed chat.

Columns = dict[str, list[Any]]


def plain_rows(cells: Columns, layout: Layout) -> tuple[Host, Transcripts] | None:
    """A mask of the rows that the shortcut takes, and their transcripts."""
    if layout.document or layout.template:
        return None
    prompt = layout.prompts[0]
    is_chat = isinstance(cells[prompt][0], list)
    used = [prompt] if is_chat else [prompt, *layout.answers[:1]]
    allowed = np.ones(len(cells[prompt]), bool)
    for name in cells.keys() - {*used, layout.stray_text}:
        allowed &= np.array([cell is None or cell == "" for cell in cells[name]])
    mask, transcripts = _chats(cells[prompt], allowed) if is_chat else _texts(cells, used, allowed)
    return (mask, transcripts) if mask.any() and _is_clean(transcripts.texts) else None


def _texts(cells: Columns, used: list[str], allowed: Host) -> tuple[Host, Transcripts]:
    """A prompt, or a prompt and its answer."""
    mask = allowed
    for name in used:
        is_text = [type(cell) is str and _STARTS_AS_TEXT(cell) is not None for cell in cells[name]]
        mask = mask & np.array(is_text)
    rows = itertools.compress(zip(*(cells[name] for name in used), strict=True), mask.tolist())
    ones = np.ones(mask.sum(), np.int64)
    is_answered = np.full(len(ones), len(used) == 2)
    return mask, Transcripts(
        roles=np.tile(np.array([USER, ASSISTANT][: len(used)], np.uint8), len(ones)),
        texts=_line_feeds(list(itertools.chain.from_iterable(rows))),
        lengths=ones * len(used),
        prompt_lengths=ones,
        contexts=ones,
        has_reference=is_answered,
        has_answer=is_answered,
    )


def _chats(cells: list[Any], allowed: Host) -> tuple[Host, Transcripts]:
    """Chats that end with an answer, and whose messages are only a role and some text."""
    chats = [cell if type(cell) is list and cell else [None] for cell in cells]
    messages: list[Any] = list(itertools.chain.from_iterable(chats))
    is_sharegpt = isinstance(messages[0], dict) and "from" in messages[0]
    role, content = ("from", "value") if is_sharegpt else ("role", "content")
    messages = [m if type(m) is dict and len(m) == 2 else {} for m in messages]
    texts = [message.get(content) for message in messages]
    roles = np.array([_CODES.get(str(m.get(role)), _OTHER) for m in messages], np.uint8)
    is_text = [type(text) is str and bool(text) and not text.isspace() for text in texts]
    roles[~np.array(is_text)] = _OTHER

    lengths = np.fromiter(map(len, chats), np.int64)
    starts = np.cumsum(lengths) - lengths
    mask = allowed & ~np.logical_or.reduceat(roles == _OTHER, starts)
    mask &= (roles[starts] != ASSISTANT) & (roles[starts + lengths - 1] == ASSISTANT)
    taken = np.repeat(mask, lengths)
    is_answered = np.ones(mask.sum(), bool)
    return mask, Transcripts(
        roles=roles[taken],
        texts=_line_feeds(list(itertools.compress(texts, taken.tolist()))),
        lengths=lengths[mask],
        prompt_lengths=lengths[mask] - 1,
        contexts=np.zeros(len(is_answered), np.int64),
        has_reference=is_answered,
        has_answer=is_answered,
    )


def _line_feeds(texts: list[Any]) -> list[str]:
    return [text.replace("\r\n", "\n") if "\r" in text else text for text in texts]


def _is_clean(texts: list[str]) -> bool:
    """Whether no text holds half of a surrogate pair."""
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        return False
    return True
