"""Which columns make an example: prompt and completion, a chat, Alpaca's, or a document."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from mlxcluster.data.example import Example
from mlxcluster.data.messages import (
    BadCell,
    Message,
    as_text,
    find_chat,
    is_padded,
    read_answer,
    read_chat,
    read_prompt,
    read_tools,
    said,
)
from mlxcluster.data.printed import parse_printed
from mlxcluster.data.rows import Row, find_column, fold, is_blank, require_column, text_of
from mlxcluster.data.settings import DataSettings
from mlxcluster.errors import InputError

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question")
COMPLETIONS = ("completion", "answer")
RESPONSES = ("output", "response")
INPUTS = ("input", "context")
PAIR = ("chosen", "rejected")
USUAL_COLUMNS = (*CHATS, *PROMPTS, *COMPLETIONS, *RESPONSES, *PAIR, "instruction", "text")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class Layout:
    """Maps columns to examples. Of several `prompts` or `answers`, a row uses its first."""

    has_plain_rows: ClassVar[bool] = True  # Whether `plain_rows` may index them.

    document: str | None = None
    template: str | None = None
    prompts: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    answer_is_named: bool = False
    inputs: tuple[str, ...] = ()  # Alpaca's, which follow the instruction.
    history: str | None = None
    system: str | None = None
    tools: str | None = None
    stray_text: str | None = None  # A `text` column that the layout has no place for.

    @property
    def columns(self) -> list[str]:
        names = [self.document, *placeholders(self.template), *self.prompts, *self.inputs]
        names += [self.history, *self.answers, self.system, self.tools, self.stray_text]
        return [name for name in dict.fromkeys(names) if name]

    def __str__(self) -> str:
        kind = "chats" if self.prompts and fold(self.prompts[0]) in CHATS else "prompts"
        sources: dict[str, list[str | None]] = {
            "documents": [self.document],
            kind: [" and ".join(placeholders(self.template)), *self.prompts],
            "inputs": list(self.inputs),
            "earlier turns": [self.history],
            "answers": list(self.answers),
            "system messages": [self.system],
            "tools": [self.tools],
        }
        named = {what: " or ".join(filter(None, names)) for what, names in sources.items()}
        return ", ".join(f"{what} from {names}" for what, names in named.items() if names)

    def example(self, row: Row) -> Example | None:
        """The row as an example, or None if it has no prompt."""
        try:
            return self._example(row)
        except BadCell as error:
            raise InputError(f"{row.where}: {error}.") from None
        except RecursionError:
            raise InputError(f"{row.where}: a cell is nested too deeply to read.") from None

    def split_text(self, example: Example) -> str:
        """The text whose hash assigns a row to its split. Users' held-out results depend on it.

        It is made from the cells, so that no change in how chats are read can move a row.
        """
        row = example.row
        if example.text is not None:
            return example.text
        if self.template:
            return fill(self.template, row, text_of)
        filled = [name for name in self.prompts if not is_blank(row.get(name))]
        name = next((name for name in filled if fold(name) in PROMPTS), filled[0])
        chat = find_chat(row.get(name))
        if chat is None:
            cells = [row.get(name), *self._input_cells(row, name)]
            return text_of(cells)
        turns = [Row(row.where, message) for message in chat if isinstance(message, dict)]
        if read_chat(chat[-1:], padded=False)[0]["role"] == "assistant":
            turns.pop()
        return text_of([turn.get("content" if turn.get("role") else "value") for turn in turns])

    def indexed(self, example: Example) -> Example:
        """The example as it is compared with others."""
        return example

    def _example(self, row: Row) -> Example | None:
        if self.document and not is_blank(row.get(self.document)):
            return Example([], row, text=as_text(row.get(self.document)))
        name = next((name for name in self.prompts if not is_blank(row.get(name))), "")
        chat = find_chat(row.get(name), expected=fold(name) in CHATS) if name else None
        shows_padding = is_padded(chat or [])

        def padded(column: str) -> bool:
            return shows_padding or (row.has_structs and not isinstance(row.get(column), str))

        if chat is None:
            prompt = self._plain_prompt(row, name)
            if not prompt.strip():
                self._refuse_stray_text(row)
                return None
            earlier = _read_history(row.get(self.history)) if self.history else []
            messages = [*earlier, {"role": "user", "content": prompt}]
            plain_prompt = None if earlier else prompt
        else:
            messages, plain_prompt = read_chat(chat, padded=padded(name)), None
        if all(message["role"] == "assistant" for message in messages):
            return None

        tools = read_tools(row.get(self.tools), padded=padded(self.tools)) if self.tools else None
        example = Example(self._with_system(row, messages), row, tools, plain_prompt=plain_prompt)
        is_whole_chat = chat is not None and (fold(name) in CHATS or not self.answers)
        filled = (x for x in self.answers if not is_blank(row.get(x)) or row.get(x) == [])
        name = next(filled, "")
        answer = read_answer(row.get(name), padded=padded(name)) if name else []
        return example if is_whole_chat and not answer else self._answered(example, answer, name)

    def _plain_prompt(self, row: Row, name: str) -> str:
        if self.template:
            return fill(self.template, row, as_text)
        if not name:
            return ""
        inputs = [as_text(cell) for cell in self._input_cells(row, name)]
        return "\n\n".join([read_prompt(row.get(name)), *inputs])

    def _input_cells(self, row: Row, prompt_column: str) -> list[Any]:
        names = self.inputs if fold(prompt_column) == "instruction" else ()
        return [row.get(name) for name in names if not is_blank(row.get(name))]

    def _refuse_stray_text(self, row: Row) -> None:
        if not self.stray_text or is_blank(row.get(self.stray_text)):
            return
        if all(row.get(name) is None for name in (*self.prompts, *self.answers)):
            raise BadCell(
                f"this row has only {self.stray_text}, and others have {self.prompts[0]}. "
                f"To read such rows as documents, pass --text-column {self.stray_text}"
            )

    def _with_system(self, row: Row, messages: list[Message]) -> list[Message]:
        if not self.system or is_blank(row.get(self.system)):
            return messages
        system = {"role": "system", "content": as_text(row.get(self.system))}
        return messages if messages[0] == system else [system, *messages]

    def _answered(self, example: Example, answer: list[Message], name: str) -> Example:
        """The example, with the `answer` from the column `name` added."""
        if answer and answer[0]["role"] in ("system", "user"):
            example, answer = past_the_prompt(example, answer, name)
        messages = example.messages
        if messages[-1]["role"] != "assistant":
            return replace(example, messages=messages + answer, context=len(messages))

        if not answer or said(answer[-1]).strip() == said(messages[-1]).strip():
            return example
        if self.answer_is_named:
            return replace(example, messages=messages[:-1] + answer, context=len(messages) - 1)
        if fold(name) == "completion":
            raise BadCell(
                f"the chat ends with an answer, and {name} has another. To use that one, "
                f"pass --completion-column {name}"
            )
        # A worked solution in the chat is for SFT, and the bare answer beside it for rewards.
        return example if fold(name) in RESPONSES else replace(example, gold=said(answer[-1]))


def placeholders(template: str | None) -> list[str]:
    return [name for name in _PLACEHOLDER.findall(template or "") if name]


def named_columns(settings: DataSettings) -> list[str]:
    """The columns that the settings name. Raises if the settings contradict each other."""
    ways = {
        "--prompt-column": settings.prompt_column,
        "--prompt-template": settings.prompt_template,
        "--text-column": settings.text_column,
    }
    if len(given := [flag for flag, value in ways.items() if value]) > 1:
        raise InputError(f"{' and '.join(given)} exclude each other. Pass one.")
    in_template = placeholders(settings.prompt_template)
    if settings.prompt_template and not in_template:
        raise InputError('--prompt-template names no column. Write it like "{subject}: {body}".')
    names = [settings.prompt_column, settings.completion_column, settings.text_column]
    return [name for name in (*names, *in_template) if name]


def choose_layout(settings: DataSettings, columns: list[str], file: str) -> Layout:
    def named(name: str | None, flag: str) -> tuple[str, ...]:
        return (require_column(columns, name, file, f"Check {flag}."),) if name else ()

    for name in placeholders(settings.prompt_template):
        require_column(columns, name, file, "The prompts need it.")
    prompts = named(settings.prompt_column, "--prompt-column")
    answers = named(settings.completion_column, "--completion-column")
    documents = named(settings.text_column, "--text-column")
    taken = {fold(name) for name in named_columns(settings)}
    free = [name for name in columns if fold(name) not in taken]
    text = find_column(free, "text")
    tool_names = ("tools", "functions") if among(columns, CHATS) else ("tools",)
    layout = Layout(
        document=next(iter(documents), None),
        template=settings.prompt_template or None,
        prompts=prompts,
        answers=answers or _usual_answers(free),
        answer_is_named=bool(answers),
        system=next(iter(among(free, ("system", "system_prompt"))), None),
        tools=next(iter(among(free, tool_names)), None),
    )
    if prompts or layout.template:
        return layout

    if prompts := _usual_prompts(free, has_completion=bool(answers or among(free, COMPLETIONS))):
        is_alpaca = bool(find_column(prompts, "instruction"))
        inputs = among(free, INPUTS) if is_alpaca else ()
        history = find_column(free, "history") if is_alpaca else None
        return replace(layout, prompts=prompts, inputs=inputs, history=history, stray_text=text)
    if documents and answers:
        return replace(layout, document=None, prompts=documents)
    if documents or (text and len(set(map(fold, columns))) == 1):
        return Layout(document=layout.document or text)
    if layout.answers and (prompts := among(free, ("text", "input"))[:1]):
        return replace(layout, prompts=prompts)
    advice = "Name it with --prompt-column."
    if text:
        advice = (
            f"If {text} holds whole documents to learn, pass --text-column {text}. If it holds "
            f"prompts, pass --prompt-column {text}, and --completion-column for their answers."
        )
    return replace(layout, prompts=(require_column(columns, "prompt", file, advice),))


def among(columns: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(None, (find_column(columns, name) for name in names)))


def _usual_prompts(columns: list[str], *, has_completion: bool) -> tuple[str, ...]:
    """The prompt columns to try, by their conventional names.

    A prompt column with no completion column is usually derived: from a chat's first turn, as in
    UltraChat, or from Alpaca's three columns, often with the answer in it.
    """
    if has_completion:
        return among(columns, (*PROMPTS, *CHATS, "instruction"))
    if among(columns, RESPONSES) and among(columns, ("instruction",)):
        return among(columns, (*CHATS, "question", "instruction", "prompt"))
    return among(columns, (*CHATS, *PROMPTS, "instruction"))


def _usual_answers(columns: list[str]) -> tuple[str, ...]:
    is_alpaca = find_column(columns, "instruction") and not among(columns, PROMPTS)
    return among(columns, RESPONSES + COMPLETIONS if is_alpaca else COMPLETIONS + RESPONSES)


def fill(template: str, row: Row, write: Callable[[Any], str]) -> str:
    """Fill in a template. Unlike `str.format`, it takes any column name and no attributes."""
    if all(is_blank(row.get(name)) for name in placeholders(template)):
        return ""
    return _PLACEHOLDER.sub(lambda m: write(row.get(m[1])) if m[1] else m[0][0], template)


def past_the_prompt(
    example: Example, chat: list[Message], column: str
) -> tuple[Example, list[Message]]:
    """Preference data has a whole chat as its answer. The fuller of the two histories is used."""
    prompt = example.prompt_messages
    if prompt[-1]["role"] == "system":
        return example, chat
    asked = prompt[-1]["role"], said(prompt[-1]).strip()
    ends = [i for i, turn in enumerate(chat, 1) if (turn["role"], said(turn).strip()) == asked]
    if not ends:
        raise BadCell(
            f"{column} holds a chat that does not have the prompt in it. Pass --prompt-column "
            f"{column} for that chat alone, or make it the content of an assistant's message"
        )
    history, answer = chat[: ends[-1]], chat[ends[-1] :]
    shorter, longer = sorted((history, prompt), key=lambda x: sum(m["role"] != "system" for m in x))
    whole = [m for m in shorter if m["role"] == "system" and m not in longer] + longer
    if whole != prompt:
        example = replace(
            example, messages=whole + example.messages[len(prompt) :], plain_prompt=None
        )
    return example, answer


def _read_history(cell: Any) -> list[Message]:
    """Alpaca's earlier turns: pairs of a prompt and its answer."""
    if is_blank(cell):
        return []
    if chat := find_chat(cell):
        return read_chat(chat, padded=False)
    pairs = parse_printed(cell) if isinstance(cell, str) else cell
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise BadCell('the history must be a list of pairs, such as [["Hi", "Hello"]]')
    return [
        {"role": role, "content": as_text(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
