"""Version 1 of `--data-rules`, under which the runs that release 0.1 stored are resumed.

An example was a prompt and one answer, each from one column, as stripped text.
"""

import json
import re
from typing import Any

from mlxcluster.data.example import Example
from mlxcluster.data.layouts import COMPLETIONS, PROMPTS, Layout, fill
from mlxcluster.data.messages import NOT_A_PROMPT, BadCell, Message
from mlxcluster.data.rows import Row, choose_column, fold, require_column, text_of
from mlxcluster.data.settings import DataSettings

_JSON_CHAT = re.compile(r'\s*\[\s*\{\s*"(role|content)"')


class FirstLayout(Layout):
    has_plain_rows = False

    @classmethod
    def choose(cls, settings: DataSettings, columns: list[str], file: str) -> Layout:
        def column(given: str | None, usual: tuple[str, ...], flag: str) -> tuple[str, ...]:
            return tuple(filter(None, [choose_column(columns, given, usual, file, flag)]))

        answers = column(settings.completion_column, COMPLETIONS, "--completion-column")
        if settings.prompt_template:
            return cls(template=settings.prompt_template, answers=answers)
        prompts = column(settings.prompt_column, (*PROMPTS, "messages"), "--prompt-column")
        if not prompts:
            require_column(columns, "prompt", file, "Name it with --prompt-column.")
        return cls(prompts=prompts, answers=answers)

    def split_text(self, example: Example) -> str:
        return text_of(example.prompt)

    def _example(self, row: Row) -> Example | None:
        name = "" if self.template else self.prompts[0]
        cell = fill(self.template, row, text_of) if self.template else row.get(name)
        prompt = _prompt(cell, is_chat=fold(name) == "messages")
        answer = text_of(row.get(self.answers[0])) if self.answers else ""
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            prompt, answer = prompt[:-1], answer or prompt[-1]["content"]
        if not prompt:
            return None
        if isinstance(prompt, str):
            return Example.of(prompt, answer, row)
        turn = {"role": "assistant", "content": answer}
        return Example([*prompt, turn], row, context=len(prompt))


def _prompt(cell: Any, *, is_chat: bool) -> str | list[Message]:
    if isinstance(cell, str) and (is_chat or _JSON_CHAT.match(cell)):
        try:
            cell = json.loads(cell)
        except ValueError:
            return text_of(cell)
    if not isinstance(cell, list | dict):
        return text_of(cell)
    turns = [Row("", item if isinstance(item, dict) else {}) for item in cell]
    if any(turn.get("role") is None or turn.get("content") is None for turn in turns):
        raise BadCell(NOT_A_PROMPT)
    return [
        {"role": text_of(turn.get("role")).lower(), "content": text_of(turn.get("content"))}
        for turn in turns
    ]
