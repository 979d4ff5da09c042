"""Preference data, in TRL's layouts: a prompt with a chosen and a rejected answer.

An explicit prompt is in columns of its own, which are read as for any other example. An implicit
one is what the two answers begin with, be they chats or text.
"""

import os
from dataclasses import dataclass, fields, replace

from mlxcluster.data import layouts
from mlxcluster.data.example import Example
from mlxcluster.data.layouts import Layout, past_the_prompt
from mlxcluster.data.messages import (
    BadCell,
    Message,
    as_text,
    find_chat,
    is_padded,
    read_answer,
    read_tools,
    said,
)
from mlxcluster.data.rows import Row, find_column, fold, is_blank, require_column, text_of
from mlxcluster.data.settings import DataSettings

_PROMPT_COLUMNS = (*layouts.PROMPTS, *layouts.CHATS, "instruction", "text", "input")


@dataclass(frozen=True)
class PairLayout(Layout):
    """Its two `answers` are the chosen and the rejected. Implicit `prompts` name the first."""

    has_plain_rows = False

    others: tuple[str, ...] = ()  # Columns that may hold the prompts, where none was named.

    @property
    def columns(self) -> list[str]:
        return [*super().columns, *self.others]

    def __str__(self) -> str:
        chosen, rejected = self.answers
        if self._is_implicit:
            return f"prompts from what {chosen} and {rejected} begin with, answers from the rest"
        return f"{self._of_prompts}, chosen answers from {chosen}, rejected ones from {rejected}"

    def split_text(self, example: Example) -> str:
        if self._is_implicit:
            return text_of(example.prompt_messages)
        return self._of_prompts.split_text(example)

    @property
    def _is_implicit(self) -> bool:
        return bool(self.prompts) and self.prompts[0] in self.answers

    @property
    def _of_prompts(self) -> Layout:
        usual = {field.name: getattr(self, field.name) for field in fields(Layout)}
        return replace(Layout(**usual), answers=())

    def _example(self, row: Row) -> Example | None:
        return self._implicit(row) if self._is_implicit else self._explicit(row)

    def _explicit(self, row: Row) -> Example | None:
        if not (asked := self._of_prompts._example(row)):
            return None
        chats = []
        for column in self.answers:
            before, answer = asked, self._answer(row, column)
            if answer[0]["role"] in ("system", "user"):
                before, answer = past_the_prompt(replace(asked, context=0), answer, column)
            chats.append(before.prompt_messages + answer)
        last = asked.messages[-1]
        if last["role"] == "assistant" and not any(said(last) == said(x[-1]) for x in chats):
            raise BadCell(
                "the prompt ends with an assistant's message that is neither of the answers. "
                "Move its text to the start of both, or remove it"
            )
        return self._forked(asked, *chats)

    def _implicit(self, row: Row) -> Example | None:
        cells = [row.get(column) for column in self.answers]
        if any(map(is_blank, cells)):
            return None
        if not any(map(find_chat, cells)):
            for column in filter(None, (self.system, self.tools)):
                if not is_blank(row.get(column)):
                    raise BadCell(f"{column} needs a prompt. Name its column with --prompt-column")
            return self._forked_text(row, *map(as_text, cells))
        chats = [self._with_system(row, self._answer(row, column)) for column in self.answers]
        tools = read_tools(row.get(self.tools), padded=row.has_structs) if self.tools else None
        return self._forked(Example([], row, tools), *chats)

    def _answer(self, row: Row, column: str) -> list[Message]:
        cell = row.get(column)
        if isinstance(cell, bool):
            raise BadCell(f"{column} is {cell}, which is no answer. Check the columns")
        padded = is_padded(find_chat(cell) or []) or (row.has_structs and not isinstance(cell, str))
        return read_answer(cell, padded=padded) or [{"role": "assistant", "content": ""}]

    def _forked(self, example: Example, chosen: list[Message], rejected: list[Message]) -> Example:
        """The prompt ends before the last turn of the assistant that both reach alike."""
        context, is_asked = 0, False
        for i, (one, other) in enumerate(zip(chosen, rejected, strict=False)):
            if is_asked and one["role"] == other["role"] == "assistant":
                context = i
            if one != other:
                break
            is_asked = is_asked or one["role"] != "assistant"
        if not context:
            raise self._no_common_prompt()
        plain = example.plain_prompt if chosen[:context] == example.messages else None
        return Example(
            chosen, example.row, example.tools, context, None, plain, rejected=rejected[context:]
        )

    def _forked_text(self, row: Row, chosen: str, rejected: str) -> Example:
        """As in TRL, a space before the first difference goes to the answers."""
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")  # noqa: RUF071
        if not prompt.strip():
            raise self._no_common_prompt()
        self._refuse_another_prompt(row, prompt)
        example = Example.of(prompt, chosen[len(prompt) :], row)
        worse = {"role": "assistant", "content": rejected[len(prompt) :]}
        return replace(example, text=prompt, rejected=[worse])

    def _refuse_another_prompt(self, row: Row, prompt: str) -> None:
        """Two answers often open with the same words, which then only look like a prompt."""
        for column in self.others:
            cell = row.get(column)
            if not isinstance(cell, str) or cell.strip() in prompt:
                continue
            is_a_label = len(cell.split()) == 1 and len(cell) < len(prompt)
            if not is_a_label:
                raise BadCell(
                    f"the prompt may be in {column}, or be what {' and '.join(self.answers)} begin "
                    f"with. Pass --prompt-column {column} or --prompt-column {self.answers[0]}"
                )

    def _no_common_prompt(self) -> BadCell:
        return BadCell(
            f"{' and '.join(self.answers)} are not two answers to one prompt. Make them begin "
            "alike, or name the column of prompts with --prompt-column"
        )


def choose_pair_layout(
    chosen: str, rejected: str, settings: DataSettings, columns: list[str], file: str
) -> Layout:
    chosen = require_column(columns, chosen, file, "Name the better answers with --chosen-column.")
    rejected = require_column(columns, rejected, file, "Name the worse with --rejected-column.")
    others = [name for name in columns if name not in (chosen, rejected)]
    is_named = settings.prompt_column or settings.prompt_template
    is_implicit = not is_named and not any(find_column(others, name) for name in _PROMPT_COLUMNS)
    if is_implicit:
        settings = replace(settings, prompt_column=chosen)
    usual = layouts.choose_layout(replace(settings, completion_column=chosen), columns, file)
    layout = replace(PairLayout(**vars(usual)), answers=(chosen, rejected))
    if not is_implicit:
        return layout
    unread = (name for name in others if name not in layout.columns)
    of_no_side = (
        x for x in unread if fold(chosen) not in fold(x) and fold(rejected) not in fold(x)
    )
    return replace(layout, others=tuple(of_no_side))
