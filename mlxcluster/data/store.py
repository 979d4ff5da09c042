"""A data set's rows, as Arrow batches in a temporary file, and their index."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.batches import Batch, Origin, ReadOptions
from mlxcluster.data.example import Example
from mlxcluster.data.index import EARLIER_PROMPT, ENTRY, Transcripts, index
from mlxcluster.data.layouts import Layout
from mlxcluster.data.plain_rows import plain_rows
from mlxcluster.data.spill import Records, Spill

# An example's batch, its position there, and its line or row in the user's file.
_PLACE = np.dtype([("batch", "<u4"), ("position", "<u4"), ("number", "<u8")])


@dataclass(frozen=True)
class _StoredBatch:
    origin: Origin
    start: int
    end: int


class Store:
    """Rows are validated as they are added, so a bad one is found at once and not at step 5,000."""

    def __init__(self, layout: Layout, options: ReadOptions) -> None:
        self.layout, self.options = layout, options
        self.entries = Records(ENTRY)
        self.earlier_prompts = Records(EARLIER_PROMPT)
        self.skipped, self.first_skipped = 0, ""  # Rows with no prompt.
        self._places = Records(_PLACE)
        self._arrow = Spill()
        self._batches: list[_StoredBatch] = []

    def __len__(self) -> int:
        return len(self.entries)

    def add(self, batch: Batch) -> None:
        groups = self._transcribe(batch)
        if not groups:
            return
        positions = np.sort(np.concatenate([group for group, _ in groups]))
        entries = np.zeros(len(positions), ENTRY)
        for group, transcripts in groups:
            order = np.searchsorted(positions, group)
            entries[order], earlier = index(transcripts, len(self) + order)
            self.earlier_prompts.append(earlier)
        self.entries.append(entries)

        places = np.zeros(len(positions), _PLACE)
        places["batch"], places["position"] = len(self._batches), positions
        places["number"] = np.asarray(batch.numbers)[positions]
        self._places.append(places)
        start = self._arrow.size_bytes
        self._arrow.append(_serialize(batch.to_arrow()))
        self._batches.append(_StoredBatch(batch.origin, start, self._arrow.size_bytes))

    def example(self, row: int) -> Example:
        import pyarrow.ipc

        batch_number, position, number = self._places[row].item()
        batch = self._batches[batch_number]
        table = pyarrow.ipc.open_stream(self._arrow.read(batch.start, batch.end)).read_all()
        values = self.options.only_wanted(batch.origin.values(table.slice(position, 1))[0])
        example = self.layout.example(batch.origin.row(number, values))
        assert example is not None, "only rows with a prompt are stored"
        return example

    def _transcribe(self, batch: Batch) -> list[tuple[Host, Transcripts]]:
        """The rows that have a prompt, in groups: their positions and their transcripts."""
        cells = {name: batch.cells(name) for name in self.layout.columns}
        groups, is_left = [], np.ones(len(batch.numbers), bool)
        for mask, transcripts in plain_rows(cells, self.layout):
            groups.append((np.flatnonzero(mask), transcripts))
            is_left &= ~mask

        examples = {}
        for position in np.flatnonzero(is_left).tolist():
            values = {name: column[position] for name, column in cells.items()}
            row = batch.origin.row(batch.numbers[position], values)
            if example := self.layout.example(row):
                examples[position] = example
            else:
                self.skipped += 1
                self.first_skipped = self.first_skipped or row.where
        if examples:
            transcripts = Transcripts.of(list(examples.values()), self.layout)
            groups.append((np.array(list(examples)), transcripts))
        return groups


def _serialize(table: Any) -> Any:
    import pyarrow.ipc  # Slow to import, and many commands read no table.

    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema.remove_metadata()) as writer:
        writer.write_table(table)
    return sink.getvalue()
