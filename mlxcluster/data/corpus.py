"""Running text, from text files or a table's column, as one stream of tokens for each split."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.batches import ReadOptions, columns_of
from mlxcluster.data.choice import choose_by_name, warn_of_unread
from mlxcluster.data.listing import listed
from mlxcluster.data.locate import locate, names_under, record_of, with_record
from mlxcluster.data.naming import is_split_word, splits_in, stem_of
from mlxcluster.data.rows import choose_column, require_column, text_of
from mlxcluster.data.source import LONE, SourceSettings
from mlxcluster.data.tables import SUFFIXES, check_size, read_batches, read_table
from mlxcluster.errors import InputError
from mlxcluster.paths import user_path
from mlxcluster.text import format_suffix, open_binary, read_text

log = logging.getLogger(__name__)

TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw", ".tokens")
TEXT_COLUMNS = ("text", "content", "document")
# Text is tokenized in pieces, since tokenizers use many times the memory of their input.
PIECE_CHARS = 1 << 18
_LINE_START = re.compile(r"(?<=\S\n)(?=\S)")


@dataclass(frozen=True)
class Corpus:
    """Each window's last token is the next one's first, so every token is predicted once."""

    tokens: Host
    window: int

    def __len__(self) -> int:
        return max(0, len(self.tokens) - 1) // self.window

    def windows(self, rows: Sequence[int]) -> Host:
        """These windows, each with one more token for its last target."""
        starts = np.array(rows)[:, None] * self.window
        return self.tokens[starts + np.arange(self.window + 1)].astype(np.int32)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.tokens.data).hexdigest()[:16]


def load_corpus(
    source: SourceSettings, column: str | None, encode: Callable[[str], Host], end: int, window: int
) -> tuple[Corpus, Corpus]:
    """The training and validation corpora. The token `end` follows each file or row.

    If there is only one split, its last tenth is held out, provided that each side gets a window.
    """
    files = _by_split(source)
    if len(files) == 1:
        files = {"train": next(iter(files.values()))}
    if "train" not in files:
        raise InputError(f"{source.data} has no train split. Name one with --train-split.")
    held_name = "validation" if "validation" in files else "test"

    def tokens_of(paths: Sequence[Path]) -> Host:
        parts = [np.zeros(0, np.uint16)]
        for document in _documents(source, paths, column):
            parts += [*map(encode, _pieces(document)), np.array([end], np.min_scalar_type(end))]
        return np.concatenate(parts)

    train = tokens_of(files["train"])
    held_out = tokens_of(files.get(held_name, []))
    cut = len(train) - max(len(train) // 10, window + 1)
    if held_name not in files and cut > window:
        train, held_out = train[:cut], train[cut:]
    if len(train) <= window:
        raise InputError(
            f"{source.data} has {len(train)} tokens to train on, and one sequence takes "
            f"{window + 1}. Pass more text, or a lower --seq-len."
        )
    return Corpus(train, window), Corpus(held_out, window)


def text_files(source: SourceSettings) -> list[Path]:
    """What another node needs of a folder, for `load_corpus` to read the same text."""
    return with_record(source, _by_split(source).values())


def _by_split(source: SourceSettings) -> dict[str, list[Path]]:
    """A folder of both text files and tables is read as whichever there is more of."""
    folder = user_path(source.data or "")
    is_plain_folder = source.data and folder.is_dir() and not record_of(folder)
    if not is_plain_folder or source.named_splits():
        return locate(source, (*SUFFIXES, *TEXT_SUFFIXES), into_memory=True)
    names = names_under(folder)
    texts = [name for name in names if format_suffix(name) in TEXT_SUFFIXES]
    tables = [name for name in names if format_suffix(name) in SUFFIXES]
    if sum(_size(folder / x) for x in tables) > sum(_size(folder / x) for x in texts):
        return locate(source)
    if not texts:
        raise InputError(
            f"{source.data} holds no text file ({', '.join(TEXT_SUFFIXES)}) and no table"
            + (f" (found: {listed(names)}). Save them as text." if names else ". Check --data.")
        )
    if _name_splits(texts):
        choice = choose_by_name(source, names, TEXT_SUFFIXES)
    else:
        choice = {LONE: texts}
        log.info(f"The text of {source.data} is that of {listed(texts)}.")
        warn_of_unread(source, names, choice)
    return {split: [folder / name for name in chosen] for split, chosen in choice.items()}


def _name_splits(texts: Sequence[PurePosixPath]) -> bool:
    """Whether the names are meant as splits. Among books, The Train.txt is just a title."""
    splits = [splits_in(text.parts[0]) or splits_in(stem_of(text)) for text in texts]
    tops = [stem_of(PurePosixPath(text.parts[0])) for text in texts]
    untitled = [found for found, text in zip(splits, texts, strict=True) if " " not in str(text)]
    return all(splits) or any(map(is_split_word, tops)) or len(set().union(*untitled)) > 1


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # A broken link is reported when it is read.


def _documents(source: SourceSettings, paths: Sequence[Path], column: str | None) -> Iterator[str]:
    check_size(source.data, sum(map(_size, paths)))
    characters = 0  # The size of a compressed file does not bound its text.
    for path in paths:
        if format_suffix(path) in SUFFIXES:
            documents = _text_cells(path, column, source.encoding)
        else:
            documents = _whole_text(path, source.encoding)
        for document in documents:
            characters += len(document)
            check_size(source.data, characters)
            yield document


def _whole_text(path: Path, encoding: str | None) -> Iterator[str]:
    size_bytes = 0
    with open_binary(path) as file:
        while block := file.read(PIECE_CHARS):
            size_bytes += len(block)
            check_size(path, size_bytes)
    yield from filter(str.strip, [read_text(path, encoding)])


def _text_cells(path: Path, column: str | None, encoding: str | None) -> Iterator[str]:
    names = [column] if column else TEXT_COLUMNS
    options = ReadOptions(expected=names, columns=(), encoding=encoding)
    if not (columns := columns_of(read_batches(path, options))):
        return
    name = choose_column(columns, column, TEXT_COLUMNS, str(path), "--text-column")
    name = require_column(columns, name or "text", str(path), "Name it with --text-column.")
    rows = read_table(path, names, columns=[name], encoding=encoding)
    yield from filter(None, (text_of(row.get(name)) for row in rows))


def _pieces(text: str) -> Iterator[str]:
    """The text in pieces that end at line breaks, which are token boundaries too."""
    start = 0
    while start < len(text):
        found = _LINE_START.search(text, start + PIECE_CHARS, start + 2 * PIECE_CHARS)
        end = found.start() if found else start + 2 * PIECE_CHARS
        yield text[start:end]
        start = end
