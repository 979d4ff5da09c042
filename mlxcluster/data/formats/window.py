"""A window that slides over a text file, and knows which line it is on."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from mlxcluster.data.batches import BATCH_BYTES, MAX_ROW_BYTES
from mlxcluster.errors import InputError
from mlxcluster.text import open_text, read_text


class RowTooLong(InputError):
    pass


class Window:
    """`text[start:]` is read and not yet consumed. Line endings are normalized to line feeds."""

    def __init__(self, path: Path, file: TextIO, encoding: str | None) -> None:
        self.path, self.text, self.start, self.line = path, "", 0, 1
        self.at_end = False
        self._file, self._held = file, ""
        self.extend()
        if self.at_end:  # A short file may be pasted from a chat, in a code fence.
            self.text = read_text(path, encoding)

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.start, to)
        self.start = to

    def extend(self) -> None:
        """Read more. For a long row the reads grow, since it is parsed again after each."""
        rest = self.text[self.start :]
        if len(rest) >= MAX_ROW_BYTES:
            raise RowTooLong(
                f"{self.path}, line {self.line}, starts a row of over {MAX_ROW_BYTES >> 20} MiB. "
                "Look for a quote that is not closed, or split the row."
            )
        count = min(max(BATCH_BYTES, len(rest) // 2), MAX_ROW_BYTES - len(rest))
        block = self._file.read(count)
        self.at_end = len(block) < count
        block, self._held = self._held + block, ""
        if self.at_end:
            block = block.rstrip("\x1a")
        elif block.endswith("\r"):  # Its line feed may be in the next block.
            cut = -2 if block.endswith("\r\r") else -1
            block, self._held = block[:cut], block[cut:]
        self.text, self.start = rest + _line_feeds(block), 0


def _line_feeds(text: str) -> str:
    """CR CR LF is what writing CRLF in text mode leaves on Windows."""
    if "\r" not in text:
        return text
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


@contextlib.contextmanager
def open_window(path: Path, encoding: str | None) -> Iterator[Window]:
    with open_text(path, encoding) as file:
        yield Window(path, file, encoding)
