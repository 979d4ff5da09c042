"""A lazy sequence of examples: a selection of the rows in a store."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import overload

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.data.example import Example
from mlxcluster.data.index import ENTRY, scramble
from mlxcluster.data.spill import BLOCK_RECORDS
from mlxcluster.data.store import Store


class Examples(Sequence[Example]):
    """An `Example` is built when it is indexed. No other method builds one."""

    def __init__(self, store: Store, rows: Host) -> None:
        self._store, self._rows = store, rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Examples": ...
    def __getitem__(self, index: int | slice) -> "Example | Examples":
        if isinstance(index, slice):
            return Examples(self._store, self._rows[index])
        return self._store.example(int(self._rows[index]))

    def take(self, indices: Sequence[int] | Host) -> "Examples":
        """The examples at the given positions, or where a mask is true."""
        chosen = np.asarray(indices)
        return Examples(self._store, self._rows[chosen] if chosen.size else self._rows[:0])

    def sample(self, most: int | None) -> "Examples":
        """A deterministic sample, in the rows' order. A larger one contains every smaller one."""
        if most is None or most >= len(self):
            return self
        chosen = np.zeros(0, np.int64)
        for start in range(0, len(self), BLOCK_RECORDS):
            pool = np.append(chosen, np.arange(start, min(start + BLOCK_RECORDS, len(self))))
            chosen = pool[np.argsort(scramble(pool))[:most]]
        return self.take(np.sort(chosen))

    def shares_prompt(self, other: "Examples") -> Host:
        """For each row, whether its prompt is that of an example of `other`, or of a turn in one.

        Case and spacing do not count. System messages tell two prompts apart if both have one.
        """
        if not self or not other:
            return np.zeros(len(self), bool)
        keys, bare_keys = self.field("key"), self.field("bare_key")
        wanted = np.union1d(keys, bare_keys)
        seen, seen_bare = np.zeros((2, len(wanted)), bool)
        for prompts in other._prompts():
            seen[_find(wanted, prompts["key"])] = True
            with_system = prompts["key"] != prompts["bare_key"]
            seen_bare[_find(wanted, prompts["bare_key"][with_system])] = True
        is_same = (seen | seen_bare)[np.searchsorted(wanted, keys)]
        return is_same | seen[np.searchsorted(wanted, bare_keys)]

    def has_key(self, keys: Host) -> Host:
        """For each row, whether the key of its prompt is one of `keys`."""
        found = [np.isin(entries["key"], keys) for entries in self._entries()]
        return np.concatenate([np.zeros(0, bool), *found])

    def sizes(self) -> Host:
        """The approximate bytes of text in each row."""
        return self.field("size")

    def has_reference(self) -> Host:
        return self.field("has_reference")

    def has_answer(self) -> Host:
        """For each row, whether it has an answer for SFT to train on."""
        return self.field("has_answer")

    def field(self, name: str) -> Host:
        """One field of the index, for each row."""
        values, start = np.empty(len(self), ENTRY[name]), 0
        for entries in self._entries():
            values[start : start + len(entries)] = entries[name]
            start += len(entries)
        return values

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the examples' content and order, whatever files they came from."""
        digest = hashlib.sha256()
        for entries in self._entries():
            digest.update(entries["digest"].tobytes())
        return digest.hexdigest()[:16]

    def _entries(self) -> Iterator[Host]:
        return self._store.entries.gather(self._rows)

    def _prompts(self) -> Iterator[Host]:
        yield from self._entries()
        is_mine = np.zeros(len(self._store), bool)
        is_mine[self._rows] = True
        for prompts in self._store.earlier_prompts.blocks():
            yield prompts[is_mine[prompts["row"]]]


def _find(ordered: Host, keys: Host) -> Host:
    """The positions in `ordered` of those keys that it has."""
    keys = np.sort(keys)  # Searching in order is several times faster.
    positions = np.searchsorted(ordered, keys) % len(ordered)
    return positions[ordered[positions] == keys]
