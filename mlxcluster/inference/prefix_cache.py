"""Which sequences a replica's KV cache holds, which a new one starts from, and which must go.

A sequence that has ended stays for as long as there is room, because the next turn of a
conversation begins with it. The arrays themselves lie on the stages, which follow the `Change`s.
"""

import enum
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from mlxcluster.inference.batch import Change
from mlxcluster.inference.requests import Score

_BLOCK_TOKENS = 256


class Snapshot(enum.Enum):
    """Why a recurrent state is kept from the middle of a sequence."""

    PROMPT = "before the prompt's last token, for another completion of it"
    TURN = "before the prompt's end, which a template may rewrite in a later turn"
    BRANCH = "where two prompts have parted, as after a system prompt"  # Marconi (Pan et al., 2024)


@dataclass
class _Cached:
    tokens: list[int]  # The scheduler's own list, which grows.
    length: int  # How many of them are in the cache, or on their way there.
    scope: Hashable  # Only sequences of one scope share a prefix.
    room: int
    in_use: bool = True
    scores: Sequence[Score] = ()  # Also the scheduler's own.
    is_lasting: bool = False  # It stays when a sequence has gone on from it.
    # TURN snapshots that outlast others: its own, and the first since its chat was last rewritten.
    # Qwen's template goes back to that one when a user speaks after a loop of tool calls.
    turns: list[int] = field(default_factory=list)


def most_idle(max_batch: int) -> int:
    """How many recurrent states are kept unused. A conversation has up to four."""
    return max(max_batch, 8)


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

    def open(
        self,
        sequence: int,
        tokens: list[int],
        scope: Hashable,
        most_tokens: int,
        scores: list[Score] | None = None,
    ) -> tuple[int, int]:
        """Begin a sequence with the longest prefix that is known in its scope.

        Gives that prefix's length, and how many tokens it has in common with any sequence. With
        `scores`, a prefix counts only if it was scored too, and its scores are added.
        One that was closed before its end may still be here, and then goes on as it is.
        """
        opened = _Cached(tokens, 0, scope, most_tokens, scores=() if scores is None else scores)
        if closed := self._cached.get(sequence):
            opened.length, opened.turns, shared = closed.length, closed.turns, 0
        else:
            shared = self._fork(sequence, opened, scores)
        self._cached[sequence] = opened
        self._evict()
        return opened.length, shared

    def extend(self, sequence: int, tokens: int) -> None:
        self._cached[sequence].length += tokens

    def snapshot(self, sequence: int, kind: Snapshot) -> None:
        """Keep a sequence as it is now, for others to start from after it has gone on."""
        source = self._cached[sequence]
        tokens = source.tokens[: source.length]
        idle = (cached for cached in self._cached.values() if not cached.in_use)
        if any(cached.tokens == tokens and cached.scope == source.scope for cached in idle):
            return
        copy = _Cached(tokens, len(tokens), source.scope, len(tokens), in_use=False)
        copy.is_lasting, copy.turns = kind is not Snapshot.PROMPT, source.turns
        self._cached[copy_id := next(self._snapshot_ids)] = copy
        self._changes.append(Change(copy_id, sequence, len(tokens)))
        if kind is Snapshot.TURN:
            source.turns.append(copy_id)
        self._touch(*source.turns)
        self._evict()

    def close(self, sequence: int) -> None:
        cached = self._cached[sequence] = self._cached.pop(sequence)
        cached.in_use, cached.room = False, cached.length
        if not cached.length:
            self._forget(sequence)

    def take_changes(self) -> list[Change]:
        changes, self._changes = self._changes, []
        return changes

    def _fork(self, sequence: int, opened: _Cached, scores: list[Score] | None) -> int:
        """Gives the most tokens that it has in common with another."""
        source_id, most_shared = None, 0
        for other, cached in self._cached.items():
            if cached.scope != opened.scope:
                continue
            shared = common_prefix(cached.tokens, opened.tokens)
            most_shared = max(most_shared, shared)
            # The last token is always run, for its logits.
            length = min(shared, cached.length, len(opened.tokens) - 1)
            if scores is not None:  # A score is that of the token after.
                length = min(length, shared - 1, len(cached.scores))
            if length > opened.length and (self._forks_anywhere or length == cached.length):
                source_id, opened.length = other, length
        if source_id is not None:
            self._continue(source_id, sequence, opened, scores)
        return most_shared

    def _continue(
        self, source_id: int, sequence: int, opened: _Cached, scores: list[Score] | None
    ) -> None:
        source = self._cached[source_id]
        self._changes.append(Change(sequence, source_id, opened.length))
        if scores is not None:
            scores += source.scores[: opened.length]
        if source.is_lasting:
            self._touch(source_id)
            return
        opened.turns = source.turns[:1]
        self._touch(*opened.turns)
        if opened.length == source.length and not source.in_use:  # The fork has all of it.
            self._forget(source_id)

    def _touch(self, *sequences: int) -> None:
        for sequence in sequences:
            if sequence in self._cached:
                self._cached[sequence] = self._cached.pop(sequence)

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
    """By blocks, since slices are compared much faster than their items."""
    length = min(len(a), len(b))
    for start in range(0, length, _BLOCK_TOKENS):
        end = min(start + _BLOCK_TOKENS, length)
        if a[start:end] != b[start:end]:
            return next(i for i in range(start, end) if a[i] != b[i])
    return length
