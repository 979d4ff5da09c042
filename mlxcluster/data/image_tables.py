"""Images in the cells of Parquet or Arrow files, as the hub and `save_to_disk` keep them."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlxcluster.data.labelled import Labelled, Picture
from mlxcluster.data.rows import Row, choose_column, is_blank, require_column
from mlxcluster.data.tables import read_table
from mlxcluster.errors import InputError

SUFFIXES = (".parquet", ".arrow")
LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


def read(files: Mapping[str, Sequence[Path]], label_column: str | None) -> dict[str, Labelled]:
    splits = {}
    for split, paths in files.items():
        if not (rows := [row for path in paths for row in read_table(path)]):
            continue
        columns, file = list(rows[0].values), str(paths[0])
        image = next((name for name in columns if _content(rows[0].values[name])), None)
        if image is None:
            raise InputError(
                f"{file} has no column of images (found: {', '.join(columns[:20])}). Pass IDX or "
                "CIFAR files, a folder of images for each class, or Parquet that holds images."
            )
        label = choose_column(columns, label_column, LABEL_COLUMNS, file, "--label-column")
        label = require_column(columns, label or "label", file, "Name it with --label-column.")
        # A test split whose answers are kept secret has -1 for every label.
        rows = [row for row in rows if not is_blank(row.get(label)) and row.get(label) != -1]
        names = dict(enumerate(_class_names(paths[0], label)))
        labels = [_label(row, label, names) for row in rows]
        if rows:
            splits[split] = Labelled([_picture(r, image) for r in rows], labels, [*names.values()])
    return splits


def has_images(path: Path) -> bool:
    import pyarrow  # Slow to import, and most runs never need it.

    with contextlib.suppress(OSError, pyarrow.ArrowException):
        return any("binary" in str(field.type) for field in _schema(path))
    return False


def _schema(path: Path) -> Any:
    import pyarrow.ipc
    import pyarrow.parquet

    if path.suffix.lower() == ".parquet":
        return pyarrow.parquet.read_schema(path)
    with pyarrow.ipc.open_stream(path) as stream:
        return stream.schema


def _content(cell: object) -> bytes | None:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None


def _picture(row: Row, column: str) -> Picture:
    if not (content := _content(row.get(column))):
        raise InputError(f"{row.where} has no image. Remove the row.")
    return Picture(row.where, content, content)


def _label(row: Row, column: str, names: Mapping[int, str]) -> str:
    cell = row.get(column)
    if isinstance(cell, list | dict | bytes):
        raise InputError(f"{row.where}: {column} must be one name or number. Check --label-column.")
    return names.get(cell, str(cell).strip())


def _class_names(path: Path, column: str) -> list[str]:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        about = json.loads(_schema(path).metadata[b"huggingface"])
        return [str(name) for name in about["info"]["features"][column]["names"]]
    return []
