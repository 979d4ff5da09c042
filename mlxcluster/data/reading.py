"""Reads files into a store, under the one layout that fits their columns."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mlxcluster.data import layouts
from mlxcluster.data.batches import Batch, ReadOptions, columns_of
from mlxcluster.data.layouts import Layout
from mlxcluster.data.rows import find_column, require_column
from mlxcluster.data.settings import DataSettings
from mlxcluster.data.store import Store
from mlxcluster.data.tables import read_batches
from mlxcluster.data.unread import warn_of_unread
from mlxcluster.errors import InputError

log = logging.getLogger(__name__)

Files = dict[str, list[Path]]
Chooser = Callable[[DataSettings, list[str], str], Layout]


class Contents(NamedTuple):
    store: Store
    spans: dict[str, slice]  # The rows of each split.
    columns_by_file: dict[Path, list[str]]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*self.columns_by_file.values())))


def read_files(
    settings: DataSettings, files: Files, extra: Collection[str] | None, choose_layout: Chooser
) -> Contents:
    """`extra` columns are kept besides the layout's. None keeps all."""
    expected = [*layouts.USUAL_COLUMNS, *layouts.named_columns(settings)]
    options = ReadOptions(expected, (), settings.encoding)
    main = (files.get("train") or _paths(files))[0]

    def choose(columns: list[str]) -> Layout:
        if not columns:
            raise InputError(f"{main} has no rows. It needs at least one prompt.")
        return choose_layout(settings, columns, str(main))

    def read(layout: Layout) -> Contents:
        wanted = None if extra is None else [*layout.columns, *extra]
        return _fill(Store(layout, replace(options, columns=wanted)), files)

    # In JSON, a column may first appear on the last line. That is rare, so guess from the top.
    try:
        layout = choose(first_columns(files, options))
    except InputError:
        batches = (batch for path in _paths(files) for batch in read_batches(path, options))
        layout = choose(columns_of(batches))
    contents = read(layout)
    if (final := choose(contents.columns)) != layout:
        contents = read(final)
    for path, columns in contents.columns_by_file.items():
        _require_prompts(final, columns, path)

    store = contents.store
    train = contents.spans.get("train", slice(0, len(store)))
    if train.start == train.stop:
        problem = "Every prompt in {} is empty" if store.skipped else "{} has no rows"
        raise InputError(f"{problem.format(main)}. Check it, and --prompt-column.")
    if store.skipped:
        log.warning(
            f"Rows with no prompt are skipped: {store.skipped}, the first at {store.first_skipped}."
        )
    warn_of_unread(final, contents.columns, str(main))
    return contents


def first_columns(files: Files, options: ReadOptions) -> list[str]:
    """The columns of each split's first rows."""

    def first_batches() -> Iterator[Batch]:
        for paths in files.values():
            batches = (batch for path in paths for batch in read_batches(path, options))
            with contextlib.closing(batches):
                yield from itertools.islice(batches, 1)

    return columns_of(first_batches())


def _fill(store: Store, files: Files) -> Contents:
    contents = Contents(store, {}, {})
    for split, paths in files.items():
        start = len(store)
        for path in paths:
            columns: dict[str, None] = {}
            for batch in read_batches(path, store.options):
                store.add(batch)
                columns |= dict.fromkeys(batch.columns)
            contents.columns_by_file[path] = list(columns)
        contents.spans[split] = slice(start, len(store))
    return contents


def _require_prompts(layout: Layout, columns: list[str], path: Path) -> None:
    """Raise if a file has rows but no prompt column, or it would be skipped as a whole."""
    needed = layouts.placeholders(layout.template)
    choices = [name for name in (layout.document, *layout.prompts) if name]
    if not any(find_column(columns, name) for name in choices):
        needed += choices[:1]
    for name in needed if columns else ():
        require_column(columns, name, str(path), "The prompts need it.")


def _paths(files: Files) -> list[Path]:
    return [path for paths in files.values() for path in paths]
