"""Running text, from text files or a table's column, as one stream of tokens for each split."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.locate import LONE, files_under, locate, split_of
from mlxcluster.data.rows import choose_column, require_column, text_of
from mlxcluster.data.source import SourceSettings
from mlxcluster.data.tables import SUFFIXES, check_size, read_table
from mlxcluster.errors import InputError
from mlxcluster.paths import user_path
from mlxcluster.text import read_text

TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens")
TEXT_COLUMNS = ("text", "content", "document")
# Tokenizers hold many times the size of what they are given.
PIECE_CHARS = 1 << 18
_ABOUT_THE_DATA = re.compile(r"readme|licen[cs]e", re.IGNORECASE)
_LINE_START = re.compile(r"(?<=\S\n)(?=\S)")


@dataclass(frozen=True)
class Corpus:
    """Each window's last token is the next one's first, so every token is predicted once."""

    tokens: Host
    window: int

    def __len__(self) -> int:
        return max(0, len(self.tokens) - 1) // self.window

    def windows(self, rows: Sequence[int]) -> Host:
        """With one token more, for the last target."""
        starts = np.array(rows)[:, None] * self.window
        return self.tokens[starts + np.arange(self.window + 1)].astype(np.int32)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.tokens.data).hexdigest()[:16]


def load_corpus(
    data: str, column: str | None, encode: Callable[[str], Host], end: int, window: int
) -> tuple[Corpus, Corpus]:
    """To train and to validate on. `end` follows each file or row.

    Of a lone split, the last tenth is held out, if that leaves a window on either side.
    """
    files = _by_split(data)
    held_name = "validation" if "validation" in files else "test"

    def tokens_of(paths: Sequence[Path]) -> Host:
        parts = [np.zeros(0, np.uint16)]
        for document in _documents(data, paths, column):
            parts += [*map(encode, _pieces(document)), np.array([end], np.min_scalar_type(end))]
        return np.concatenate(parts)

    train = tokens_of(files.get("train") or next(iter(files.values())))
    held_out = tokens_of(files.get(held_name, []))
    cut = len(train) - max(len(train) // 10, window + 1)
    if held_name not in files and cut > window:
        train, held_out = train[:cut], train[cut:]
    if len(train) <= window:
        raise InputError(
            f"{data} has {len(train)} tokens to train on, and one sequence takes {window + 1}. "
            "Pass more text, or a lower --seq-len."
        )
    return Corpus(train, window), Corpus(held_out, window)


def text_files(source: SourceSettings) -> list[Path]:
    """Those that `load_corpus` reads."""
    return [file for files in _by_split(source.data or "").values() for file in files]


def _by_split(data: str) -> dict[str, list[Path]]:
    """A folder's text files are split only if every one of them names a split."""
    path = user_path(data)
    files = files_under(path) if data and path.is_dir() else []
    texts = [
        file
        for file in files
        if file.suffix.lower() in TEXT_SUFFIXES and not _ABOUT_THE_DATA.fullmatch(file.stem)
    ]
    tables = [file for file in files if file.suffix.lower() in SUFFIXES]
    if not files or sum(map(_size, tables)) > sum(map(_size, texts)):
        return locate(SourceSettings(data=data), (*SUFFIXES, ".txt") if not files else SUFFIXES)
    if not texts:
        raise InputError(f"{data} holds no text file ({', '.join(TEXT_SUFFIXES)}) and no table.")
    splits: dict[str, list[Path]] = {}
    for file in texts:
        top = file.relative_to(path).parts[0]
        splits.setdefault(split_of(top) or split_of(file.stem) or LONE, []).append(file)
    return splits if "train" in splits and LONE not in splits else {LONE: texts}


def _size(path: Path) -> int:
    return path.stat().st_size


def _documents(data: str, paths: Sequence[Path], column: str | None) -> Iterator[str]:
    check_size(data, sum(map(_size, paths)))
    for path in paths:
        if path.suffix.lower() not in SUFFIXES:
            try:
                yield from filter(str.strip, [read_text(path)])
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
        elif rows := read_table(path, [column] if column else TEXT_COLUMNS):
            columns = list(dict.fromkeys(name for row in rows for name in row.values))
            name = choose_column(columns, column, TEXT_COLUMNS, str(path), "--text-column")
            name = require_column(columns, name or "text", str(path), "Name it with --text-column.")
            yield from filter(None, (text_of(row.get(name)) for row in rows))


def _pieces(text: str) -> Iterator[str]:
    """Cut between two lines, where tokenizers cut too."""
    start = 0
    while start < len(text):
        found = _LINE_START.search(text, start + PIECE_CHARS, start + 2 * PIECE_CHARS)
        end = found.start() if found else start + 2 * PIECE_CHARS
        yield text[start:end]
        start = end
