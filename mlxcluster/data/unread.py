"""Warnings about columns that the layout ignores, though their names suggest that they matter."""

import logging
from collections.abc import Iterator

from mlxcluster.data.layouts import CHATS, INPUTS, PROMPTS, Layout, among
from mlxcluster.data.rows import fold

log = logging.getLogger(__name__)

_ANSWER_LIKE = (
    *("answers", "responses", "outputs", "completions", "reply", "solution", "target"),
    *("reference", "summary", "tldr", "chosen", "ground_truth"),
)
_WAYS_IN = {
    ("history",): "To use it, write each row as a chat in a messages column.",
    ("reasoning_content", "reasoning", "thinking"): "To train on it, write the answer as a "
    "message, with that as its reasoning_content.",
    ("chat_template_kwargs",): "--chat-template-kwargs sets them for all rows.",
}


def warn_of_unread(layout: Layout, columns: list[str], file: str) -> None:
    unread = [name for name in columns if name not in layout.columns]
    for warning in (*_of_rivals(layout, file), *_of_left_out(layout, unread, file)):
        log.warning(warning)


def _of_rivals(layout: Layout, file: str) -> Iterator[str]:
    for other in layout.prompts[1:]:
        first = layout.prompts[0]
        if fold(first) in CHATS and fold(other) in PROMPTS:
            continue  # It repeats the first turn, as in UltraChat.
        others = [other, *(layout.inputs if fold(other) == "instruction" else ())]
        way = f"For the other, pass --prompt-column {other}"
        if not among([first, other], CHATS):
            way += f"; for all, --prompt-template {_template(*others, first)}"
        yield (
            f"Rows of {file} that have both {first} and {' with '.join(others)} are read from "
            f"the first. {way}."
        )


def _of_left_out(layout: Layout, unread: list[str], file: str) -> Iterator[str]:
    has_chats = among(layout.prompts, CHATS)
    has_answers = layout.answers or layout.document or has_chats
    if not has_answers and (likely := among(unread, _ANSWER_LIKE)):
        yield (
            f"{file} has no completion or answer column. If {likely[0]} holds the answers, "
            f"pass --completion-column {likely[0]}."
        )
    if layout.prompts and not has_chats and (likely := among(unread, INPUTS)):
        yield (
            f"The {likely[0]} column of {file} is no part of the prompts. To add it, "
            f"pass --prompt-template {_template(layout.prompts[0], likely[0])}."
        )
    for names, way in _WAYS_IN.items():
        for name in among(unread, names):
            yield f"The {name} column of {file} is no part of the examples. {way}"


def _template(*names: str) -> str:
    return '"' + " ".join(f"{{{name}}}" for name in names) + '"'
