"""Every example of a data set, and its index."""

from collections.abc import Sequence

from mlxcluster.data.example import Example
from mlxcluster.data.index import EARLIER_PROMPT, ENTRY, Transcripts, index
from mlxcluster.data.layouts import Layout
from mlxcluster.data.rows import Row
from mlxcluster.data.spill import Records


class Store:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.entries = Records(ENTRY)
        self.earlier_prompts = Records(EARLIER_PROMPT)
        self.skipped: list[str] = []
        self._examples: list[Example] = []

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, rows: Sequence[Row]) -> None:
        found = [self.layout.example(row) for row in rows]
        self.skipped += [row.where for row, e in zip(rows, found, strict=True) if e is None]
        if examples := [example for example in found if example]:
            entries, earlier = index(Transcripts.of(examples, self.layout), len(self))
            self.entries.append(entries)
            self.earlier_prompts.append(earlier)
            self._examples += examples

    def example(self, row: int) -> Example:
        return self._examples[row]
