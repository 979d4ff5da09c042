"""From `--data` to examples in three splits."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlxcluster.data import layouts
from mlxcluster.data.batches import ReadOptions
from mlxcluster.data.examples import Examples
from mlxcluster.data.locate import LONE, locate
from mlxcluster.data.reading import Chooser, first_columns, read_files
from mlxcluster.data.rows import find_column, require_column
from mlxcluster.data.settings import DataSettings
from mlxcluster.data.splits import Splits, carve_validation, split_by_hash, without_overlap
from mlxcluster.errors import InputError

SAMPLE = Path(__file__).parent / "sample"


@dataclass(frozen=True)
class Dataset:
    train: Examples
    validation: Examples
    test: Examples
    everything: Examples  # In the order of the files.
    columns: list[str]  # All columns of the files, whether read or not.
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
    choose_layout: Chooser = layouts.choose_layout,
) -> Dataset:
    """Load the splits. `columns` are read besides the examples' own; None reads all."""
    files = locate(replace(settings, data=str(SAMPLE)) if settings.data is None else settings)
    contents = read_files(settings, files, columns, choose_layout)
    store, spans, found = contents.store, contents.spans, contents.columns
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
    expected = [*layouts.USUAL_COLUMNS, *layouts.named_columns(settings), "document", also]
    columns = first_columns(locate(settings), ReadOptions(expected, (), settings.encoding))
    has_prompts = any(find_column(columns, name) for name in (*layouts.PROMPTS, *layouts.CHATS))
    if not (has_prompts or settings.prompt_column or settings.prompt_template):
        settings = replace(settings, prompt_column=find_column(columns, "document"))
    if not settings.completion_column:
        settings = replace(settings, completion_column=find_column(columns, "reference"))
    data = load_dataset(settings, columns=[also], keep_overlap=True)
    require_column(data.columns, also, data.name, "Rename the column that holds it.")
    return data.everything
