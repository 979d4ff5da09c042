"""Dealing groups of completions to ranks of unequal speed, so that they finish together.

Every rank deals from the same numbers, and so comes to the same hands.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# Paces vary by about this much, while reading a prompt twice is a sure cost. So a worker to which a
# split gives more must end this much sooner than the plain deal would.
MARGIN = 0.08
# And for less than this, a split is not worth the risk that remains.
LEAST_GAIN = 0.02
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
    """Whole groups, unless a split is clearly sooner. A slow worker may get nothing."""
    whole = _whole(groups, workers)
    safe_s = [max(end_s, (1 - MARGIN) * whole.seconds) for end_s in whole.ends_s]

    def within(limit_s: float) -> Deal | None:
        return _split(groups, workers, [min(limit_s, own_s) for own_s in safe_s])

    low, high = 0.0, (1 - LEAST_GAIN) * whole.seconds
    if len(workers) == 1 or not within(high):
        return whole
    for _ in range(_BISECTIONS):
        limit_s = (low + high) / 2
        low, high = (low, limit_s) if within(limit_s) else (limit_s, high)
    return within(high) or whole


def waits(*deals: Deal) -> list[float]:
    """How long each worker is left waiting for the last. The deals' times are from one start."""
    ends_s = [max(own) for own in zip(*(each.ends_s for each in deals), strict=True)]
    return [max(ends_s) - end_s for end_s in ends_s]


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


def _split(groups: Sequence[Work], workers: Sequence[Worker], limits_s: list[float]) -> Deal | None:
    """Each worker, from the fastest, takes the next rows for as long as it stays in its limit."""
    found, group, first = Deal([[] for _ in workers], [0.0] * len(workers)), 0, 0
    for rank in sorted(range(len(workers)), key=lambda rank: workers[rank].pace):
        pace, end_s = workers[rank]
        while group < len(groups) and pace < math.inf:
            (prompt, rows), last = groups[group], first
            end_s += pace * prompt
            while last < len(rows) and end_s + pace * rows[last] <= limits_s[rank]:
                end_s, last = end_s + pace * rows[last], last + 1
            if last > first:
                found.hands[rank].append(Piece(group, range(first, last)))
                found.ends_s[rank] = end_s
            if last < len(rows):
                first = last
                break
            group, first = group + 1, 0
    return found if group == len(groups) else None
