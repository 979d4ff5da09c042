"""Rows become examples: a prompt, perhaps a reference answer, and the other columns."""

import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from mlxcluster.data.locate import locate, tenth_of
from mlxcluster.data.rows import Row, choose_column, fold, is_blank, require_column
from mlxcluster.data.source import SourceSettings
from mlxcluster.data.tables import read_table
from mlxcluster.errors import InputError
from mlxcluster.settings import setting

log = logging.getLogger(__name__)

Message: TypeAlias = dict[str, str]

SAMPLE = Path(__file__).parent / "sample"
PROMPT_COLUMNS = ("prompt", "question", "messages")
COMPLETION_COLUMNS = ("completion", "answer")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


@dataclass(frozen=True, kw_only=True)
class DataSettings(SourceSettings):
    """Data."""

    prompt_column: str | None = setting(
        None,
        "The column of prompts or chat messages. By default prompt, question or messages.",
        metavar="NAME",
        replaces=("prompt_template",),
    )
    completion_column: str | None = setting(
        None, "The column of reference answers. By default completion or answer.", metavar="NAME"
    )
    prompt_template: str | None = setting(
        None, 'Build prompts from columns: "{subject}: {body}".', replaces=("prompt_column",)
    )


@dataclass(frozen=True)
class Example:
    prompt: str | list[Message]
    reference: str | None
    row: Row


@dataclass(frozen=True)
class Dataset:
    train: list[Example]
    validation: list[Example]
    test: list[Example]
    everything: list[Example]  # In the order of the files.
    columns: list[str]
    name: str

    def require_references(self, who: str, other_way: str = "") -> None:
        if not any(example.reference for example in self.everything):
            raise InputError(
                f"{who} needs reference answers, and {self.name} has none (found: "
                f"{', '.join(self.columns[:20])}). Name their column with "
                f"--completion-column{other_way}."
            )


def load_dataset(settings: DataSettings) -> Dataset:
    splits, columns = _read_splits(settings, PROMPT_COLUMNS, COMPLETION_COLUMNS)
    everything = [example for examples in splits.values() for example in examples]
    if len(splits) == 1:
        splits = _split_by_hash(everything)
    validation, test = splits.get("validation", []), splits.get("test", [])
    name = settings.data or "the bundled sample (model-written)"
    return Dataset(splits["train"], validation, test, everything, columns, name)


def read_examples(settings: DataSettings, also: str) -> list[Example]:
    """Every row in its order, unsplit, of a table that must `also` have that column.

    It may be an evaluation's own rollouts, which say `document` and `reference`.
    """
    prompts, references = (*PROMPT_COLUMNS, "document"), ("reference", *COMPLETION_COLUMNS)
    splits, columns = _read_splits(settings, prompts, references)
    require_column(columns, also, settings.data or "", "Rename the column that holds it.")
    return [example for examples in splits.values() for example in examples]


def _read_splits(
    settings: DataSettings, prompt_names: tuple[str, ...], completion_names: tuple[str, ...]
) -> tuple[dict[str, list[Example]], list[str]]:
    if settings.prompt_column and settings.prompt_template:
        raise InputError("--prompt-column and --prompt-template exclude each other. Pass one.")
    in_template = [name for name in _PLACEHOLDER.findall(settings.prompt_template or "") if name]
    if settings.prompt_template and not in_template:
        raise InputError('--prompt-template names no column. Write it like "{subject}: {body}".')
    named = [name for name in (settings.prompt_column, settings.completion_column) if name]
    expected = [*prompt_names, *completion_names, *named, *in_template]

    files = locate(replace(settings, data=str(SAMPLE)) if settings.data is None else settings)
    tables = {s: [r for f in paths for r in read_table(f, expected)] for s, paths in files.items()}
    if "train" not in tables and len(tables) > 1:
        raise InputError(f"{settings.data} has no train split. Name one with --train-split.")
    main = "train" if "train" in tables else next(iter(tables))
    if not tables[main]:
        raise InputError(f"{files[main][0]} has no rows. It needs at least one prompt.")
    columns = _columns(tables[main])
    file, prompt_column = str(files[main][0]), None
    if not in_template:
        prompt_column = choose_column(
            columns, settings.prompt_column, prompt_names, file, "--prompt-column"
        )
        require_column(columns, prompt_column or "prompt", file, "Name it with --prompt-column.")
    completion_column = choose_column(
        columns, settings.completion_column, completion_names, file, "--completion-column"
    )

    splits = {}
    for split, rows in tables.items():
        for name in (in_template or [prompt_column or ""]) if rows else ():
            require_column(_columns(rows), name, str(files[split][0]), "The prompts need it.")
        splits[split] = _examples(rows, settings, prompt_column, completion_column)
    if not splits[main]:
        raise InputError(f"Every prompt in {files[main][0]} is empty. Check --prompt-column.")
    return splits, columns


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.values))


def _examples(
    rows: list[Row],
    settings: DataSettings,
    prompt_column: str | None,
    completion_column: str | None,
) -> list[Example]:
    examples, empty = [], []
    for row in rows:
        cell = row.get(prompt_column) if prompt_column else _fill(settings.prompt_template, row)
        prompt = _prompt(cell, row.where, is_chat=fold(prompt_column or "") == "messages")
        reference = text_of(row.get(completion_column)) if completion_column else ""
        if isinstance(prompt, list) and prompt and prompt[-1]["role"] == "assistant":
            prompt, reference = prompt[:-1], reference or prompt[-1]["content"]
        if prompt:
            examples.append(Example(prompt, reference or None, row))
        else:
            empty.append(row.where)
    if empty:
        log.warning(f"Rows with no prompt are skipped: {len(empty)}, the first at {empty[0]}.")
    return examples


def _fill(template: str | None, row: Row) -> str:
    """Not `str.format`: names may hold spaces or dots, and nothing but columns is reachable."""
    template = template or ""
    if all(is_blank(row.get(name)) for name in _PLACEHOLDER.findall(template) if name):
        return ""
    return _PLACEHOLDER.sub(lambda m: text_of(row.get(m[1])) if m[1] else m[0][0], template)


def _prompt(cell: Any, where: str, *, is_chat: bool) -> str | list[Message]:
    if isinstance(cell, str) and (is_chat or re.match(r'\s*\[\s*\{\s*"(role|content)"', cell)):
        try:  # A chat in a CSV cell is JSON text.
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return text_of(cell)
    if not isinstance(cell, list | dict):
        return text_of(cell)
    messages = [Row(where, item if isinstance(item, dict) else {}) for item in cell]
    if any(m.get("role") is None or m.get("content") is None for m in messages):
        raise InputError(
            f"{where}: a prompt must be text, or a list of messages such as "
            '[{"role": "user", "content": "..."}].'
        )
    return [
        {"role": text_of(m.get("role")).lower(), "content": text_of(m.get("content"))}
        for m in messages
    ]


def text_of(cell: Any) -> str:
    """A cell as text. Of chat messages or content parts, that is their text."""
    if isinstance(cell, list):
        return "\n".join(text_of(item) for item in cell)
    if isinstance(cell, dict) and (cell.keys() & {"content", "text"}):
        return text_of(cell.get("content", cell.get("text")))
    if cell is None or cell != cell:  # pandas writes an empty cell as NaN.
        return ""
    # A JSON escape can leave half of a surrogate pair, which no tokenizer accepts.
    return str(cell).replace("\r\n", "\n").strip().encode(errors="replace").decode()


def _split_by_hash(examples: list[Example]) -> dict[str, list[Example]]:
    """80% train, 10% validation and 10% test, by the prompt alone.

    A row keeps its split whatever the seed, the order or the other rows, and equal prompts
    never straddle two splits. Users' held-out results rest on this rule: it must not change.
    """
    splits: dict[str, list[Example]] = {"train": [], "validation": [], "test": []}
    for example in examples:
        tenth = tenth_of(" ".join(text_of(example.prompt).split()).encode())
        splits[{8: "validation", 9: "test"}.get(tenth, "train")].append(example)
    return splits if splits["train"] else {"train": examples}
