"""Dealing groups of completions to ranks of unequal speed, so that they finish together.

Every rank deals from the same numbers, and so comes to the same hands.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# A split, or any other departure from the plain deal, must promise to gain this much. The gain
# rests on paces that vary by about as much, while reading a prompt twice is a sure cost.
LEAST_GAIN = 0.08
_BISECTIONS = 16


class Work(NamedTuple):
    """What a group costs, in tokens: once for each rank that takes part, and for each row."""

    prompt: float
    rows: Sequence[float]


class Worker(NamedTuple):
    pace: float  # Seconds a token. Infinite for one that is to get nothing.
    start_s: float = 0.0  # When it could have begun its first group.


class Piece(NamedTuple):
    group: int
    rows: range


class Deal(NamedTuple):
    hands: list[list[Piece]]
    ends_s: list[float]  # 0 for an empty hand.

    @property
    def seconds(self) -> float:
        return max(self.ends_s)


def deal(groups: Sequence[Work], workers: Sequence[Worker]) -> Deal:
    """A worker gets nothing where even one row would make it the last to finish."""
    whole = _whole(groups, workers)
    low, high = 0.0, whole.seconds * (1 - LEAST_GAIN)
    if len(workers) == 1 or not _split(groups, workers, high):
        return whole
    for _ in range(_BISECTIONS):
        limit_s = (low + high) / 2
        low, high = (low, limit_s) if _split(groups, workers, limit_s) else (limit_s, high)
    return _split(groups, workers, high) or whole


def _whole(groups: Sequence[Work], workers: Sequence[Worker]) -> Deal:
    """The largest first, each to the worker that would be done with it soonest."""
    found = Deal([[] for _ in workers], [0.0] * len(workers))
    # The last bit of a plain sum depends on Python's version, and could break a tie differently.
    costs = [prompt + math.fsum(rows) for prompt, rows in groups]
    for group in sorted(range(len(groups)), key=lambda group: -costs[group]):
        end_s, rank = min(
            ((found.ends_s[rank] or start_s) + pace * costs[group], rank)
            for rank, (pace, start_s) in enumerate(workers)
            if pace < math.inf
        )
        found.hands[rank].append(Piece(group, range(len(groups[group].rows))))
        found.ends_s[rank] = end_s
    for hand in found.hands:
        hand.sort(key=lambda piece: piece.group)
    return found


def _split(groups: Sequence[Work], workers: Sequence[Worker], limit_s: float) -> Deal | None:
    """Each worker, from the fastest, takes the next rows for as long as it stays in the limit."""
    found, group, first = Deal([[] for _ in workers], [0.0] * len(workers)), 0, 0
    for rank in sorted(range(len(workers)), key=lambda rank: workers[rank].pace):
        pace, end_s = workers[rank]
        while group < len(groups) and pace < math.inf:
            (prompt, rows), last = groups[group], first
            end_s += pace * prompt
            while last < len(rows) and end_s + pace * rows[last] <= limit_s:
                end_s, last = end_s + pace * rows[last], last + 1
            if last > first:
                found.hands[rank].append(Piece(group, range(first, last)))
                found.ends_s[rank] = end_s
            if last < len(rows):
                first = last
                break
            group, first = group + 1, 0
    return found if group == len(groups) else None
