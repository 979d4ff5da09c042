"""From `--data` to examples in three splits."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlxcluster.data import layouts
from mlxcluster.data.examples import Examples
from mlxcluster.data.locate import LONE, locate
from mlxcluster.data.rows import find_column, fold, require_column
from mlxcluster.data.settings import DataSettings
from mlxcluster.data.splits import Splits, carve_validation, split_by_hash, without_overlap
from mlxcluster.data.store import Store
from mlxcluster.data.tables import read_table
from mlxcluster.errors import InputError

log = logging.getLogger(__name__)

SAMPLE = Path(__file__).parent / "sample"


@dataclass(frozen=True)
class Dataset:
    train: Examples
    validation: Examples
    test: Examples
    everything: Examples  # In the order of the files.
    columns: list[str]  # All that the files have, read or not.
    name: str
    layout: str

    def require_references(self, who: str, other_way: str = "") -> None:
        if not self.everything.has_reference().any():
            raise InputError(
                f"{who} needs reference answers, and {self.name} has none (found: "
                f"{', '.join(self.columns[:20])}). Name their column with "
                f"--completion-column{other_way}."
            )


def load_dataset(
    settings: DataSettings,
    *,
    columns: Collection[str] | None = (),
    validation_from_train: bool = False,
    keep_overlap: bool = False,
) -> Dataset:
    """`columns` are read besides those that make the examples. None means all."""
    files = locate(replace(settings, data=str(SAMPLE)) if settings.data is None else settings)
    store, spans, found = _read(settings, files)
    everything = Examples(store, np.arange(len(store), dtype=np.uint32))
    if set(files) <= {LONE, "train"}:
        splits = split_by_hash(everything)
    else:
        names = ("train", "validation", "test")
        splits = Splits(*(everything[spans.get(name, slice(0))] for name in names))
    if not keep_overlap:
        splits = without_overlap(splits)
    if validation_from_train and not splits.validation:
        splits = carve_validation(splits)
    name = settings.data or "the bundled sample (model-written)"
    layout = str(store.layout)
    return Dataset(splits.train, splits.validation, splits.test, everything, found, name, layout)


def read_examples(settings: DataSettings, also: str) -> Examples:
    """Every row in its order, unsplit, of a table that must `also` have that column.

    It may be an evaluation's own rollouts, which say `document` and `reference`.
    """
    files = locate(settings)
    first = next(iter(files.values()))[0]
    rows = read_table(first, [*layouts.USUAL_COLUMNS, "document", "reference", also])
    columns = list(dict.fromkeys(name for row in rows for name in row.values))
    has_prompts = any(find_column(columns, name) for name in (*layouts.PROMPTS, *layouts.CHATS))
    if not (has_prompts or settings.prompt_column or settings.prompt_template):
        settings = replace(settings, prompt_column=find_column(columns, "document"))
    if not settings.completion_column:
        settings = replace(settings, completion_column=find_column(columns, "reference"))
    data = load_dataset(settings, columns=[also], keep_overlap=True)
    require_column(data.columns, also, data.name, "Rename the column that holds it.")
    return data.everything


def _read(
    settings: DataSettings, files: dict[str, list[Path]]
) -> tuple[Store, dict[str, slice], list[str]]:
    expected = [*layouts.USUAL_COLUMNS, *layouts.named_columns(settings)]
    tables = {s: [r for f in paths for r in read_table(f, expected)] for s, paths in files.items()}
    names = dict.fromkeys(name for rows in tables.values() for row in rows for name in row.values)
    columns = list({fold(name): name for name in reversed(names)}.values())[::-1]
    file = str(next(iter(files.values()))[0])
    if not columns:
        raise InputError(f"{file} has no rows. It needs at least one prompt.")
    store, spans = Store(layouts.choose_layout(settings, columns, file)), {}
    layouts.warn_of_unread(store.layout, columns, file)
    for split, rows in tables.items():
        start = len(store)
        store.add(rows)
        spans[split] = slice(start, len(store))
    if not len(store):
        raise InputError(f"Every prompt in {file} is empty. Check --prompt-column.")
    if empty := store.skipped:
        log.warning(f"Rows with no prompt are skipped: {len(empty)}, the first at {empty[0]}.")
    return store, spans, columns
