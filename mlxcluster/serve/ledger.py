"""The books of a replica's KV cache: which sequences it holds, and which must make room.

A sequence that has ended stays for as long as there is room, because the next turn of a
conversation begins with it. The arrays themselves lie on the stages, which follow the `Change`s.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.lm.history import room_for
from mlxcluster.lm.stage import Change


@dataclass
class _Entry:
    tokens: list[int]  # Those that are in the cache, or on their way there.
    scope: Hashable  # Only sequences of one scope share a prefix.
    room: int
    in_use: bool = True


class Ledger:
    def __init__(self, cache_tokens: int) -> None:
        self._capacity = room_for(cache_tokens)
        self._entries: dict[int, _Entry] = {}  # The least recently used first.
        self._changes: list[Change] = []

    def has_room(self, tokens: int) -> bool:
        """A sequence is promised all that it may come to need, so none runs out of room."""
        promised = sum(entry.room for entry in self._entries.values() if entry.in_use)
        return promised + room_for(tokens) <= self._capacity

    def open(self, sequence: int, prompt: Sequence[int], scope: Hashable, most_tokens: int) -> int:
        """Begin a sequence with the longest prefix that is known in its scope, and give its length.

        One that was closed before its end may still be here, and then goes on as it is.
        """
        if sequence in self._entries:
            length = len(self._entries[sequence].tokens)
        else:  # The last token is always run, for its logits.
            length = self._copy_prefix(sequence, prompt[:-1], scope)
        self._entries[sequence] = _Entry(list(prompt[:length]), scope, room_for(most_tokens))
        for idle in [other for other, entry in self._entries.items() if not entry.in_use]:
            if sum(entry.room for entry in self._entries.values()) > self._capacity:
                self._forget(idle)
        return length

    def extend(self, sequence: int, tokens: Sequence[int]) -> None:
        self._entries[sequence].tokens += tokens

    def close(self, sequence: int) -> None:
        entry = self._entries[sequence] = self._entries.pop(sequence)
        entry.in_use, entry.room = False, room_for(len(entry.tokens))
        if not entry.tokens:
            self._forget(sequence)

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def _copy_prefix(self, sequence: int, tokens: Sequence[int], scope: Hashable) -> int:
        known = {
            other: common_prefix(entry.tokens, tokens)
            for other, entry in self._entries.items()
            if entry.scope == scope
        }
        source = max(known, key=known.__getitem__, default=sequence)
        if length := known.get(source, 0):
            self._changes.append(Change(sequence, source, length))
            entry = self._entries[source]
            if length == len(entry.tokens) and not entry.in_use:  # The copy has all of it.
                self._forget(source)
        return length

    def _forget(self, sequence: int) -> None:
        del self._entries[sequence]
        self._changes.append(Change(sequence))


def common_prefix(a: Sequence[int] | Host, b: Sequence[int] | Host) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(np.not_equal(a[:length], b[:length]))
    return int(differing[0]) if len(differing) else length
