"""Which sequences a replica's KV cache holds, which a new one starts from, and which must go.

A sequence that has ended stays for as long as there is room, because the next turn of a
conversation begins with it. The arrays themselves lie on the stages, which follow the `Change`s.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

from mlxcluster.inference.batch import Change


@dataclass
class _Cached:
    tokens: list[int]  # The scheduler's own list, which grows.
    length: int  # How many of them are in the cache, or on their way there.
    scope: Hashable  # Only sequences of one scope share a prefix.
    room: int
    in_use: bool = True


class PrefixCache:
    """Unless it `forks_anywhere`, a sequence can be continued only from its end, and has a state
    whose size does not follow from its tokens. Then at most `most_idle` are kept unused."""

    def __init__(self, cache_tokens: int, *, forks_anywhere: bool, most_idle: int) -> None:
        self._capacity, self._forks_anywhere = cache_tokens, forks_anywhere
        self._most_idle = cache_tokens if forks_anywhere else most_idle
        self._cached: dict[int, _Cached] = {}  # The least recently used first.
        self._changes: list[Change] = []
        self._snapshot_ids = itertools.count(-1, -1)

    def has_room(self, tokens: int) -> bool:
        """A sequence is promised all that it may come to need, so none runs out of room."""
        promised = sum(cached.room for cached in self._cached.values() if cached.in_use)
        return promised + tokens <= self._capacity

    def open(self, sequence: int, tokens: list[int], scope: Hashable, most_tokens: int) -> int:
        """Begin a sequence with the longest prefix that is known in its scope, and give its length.

        One that was closed before its end may still be here, and then goes on as it is.
        """
        if sequence in self._cached:
            length = self._cached[sequence].length
        else:  # The last token is always run, for its logits.
            length = self._fork(sequence, tokens[:-1], scope)
        self._cached[sequence] = _Cached(tokens, length, scope, most_tokens)
        self._evict()
        return length

    def extend(self, sequence: int, tokens: int) -> None:
        self._cached[sequence].length += tokens

    def snapshot(self, sequence: int) -> None:
        """Keep a sequence as it is now, for others to start from after it has gone on."""
        source = self._cached[sequence]
        tokens = source.tokens[: source.length]
        idle = (cached for cached in self._cached.values() if not cached.in_use)
        if not any(cached.tokens == tokens and cached.scope == source.scope for cached in idle):
            copy = next(self._snapshot_ids)
            self._cached[copy] = _Cached(tokens, len(tokens), source.scope, len(tokens), False)
            self._changes.append(Change(copy, sequence, len(tokens)))
            self._evict()

    def close(self, sequence: int) -> None:
        cached = self._cached[sequence] = self._cached.pop(sequence)
        cached.in_use, cached.room = False, cached.length
        if not cached.length:
            self._forget(sequence)

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def _fork(self, sequence: int, tokens: list[int], scope: Hashable) -> int:
        known = {}
        for other, cached in self._cached.items():
            if cached.scope == scope:
                length = common_prefix(cached.tokens[: cached.length], tokens)
                known[other] = length if self._forks_anywhere or length == cached.length else 0
        source = max(known, key=known.__getitem__, default=sequence)
        if length := known.get(source, 0):
            self._changes.append(Change(sequence, source, length))
            cached = self._cached[source]
            if length == cached.length and not cached.in_use:  # The fork has all of it.
                self._forget(source)
        return length

    def _evict(self) -> None:
        idle = [sequence for sequence, cached in self._cached.items() if not cached.in_use]
        excess = sum(cached.room for cached in self._cached.values()) - self._capacity
        while idle and (excess > 0 or len(idle) > self._most_idle):
            excess -= self._cached[idle[0]].room
            self._forget(idle.pop(0))

    def _forget(self, sequence: int) -> None:
        del self._cached[sequence]
        self._changes.append(Change(sequence))


def common_prefix(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:
        return length
    return next(i for i in range(length) if a[i] != b[i])
