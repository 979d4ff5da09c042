"""Load balancing: assigning groups of completions to ranks so that they finish together.

Every rank starts from the same numbers, and so computes the same assignment.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# Throughput varies by about this much, while a second prefill of a prompt is a sure cost. So a rank
# to which a split gives more work must finish this much sooner than the unsplit assignment does.
MARGIN = 0.08
# A split that shortens the step by less than this is not worth the risk.
LEAST_GAIN = 0.02
_BISECTIONS = 16


class Work(NamedTuple):
    """What a group costs, in tokens: once for each rank that takes part, and for each row."""

    prompt: float
    rows: Sequence[float]


class Speed(NamedTuple):
    token_s: float  # Seconds a token. Infinite for a rank that is to get nothing.
    start_s: float = 0.0  # When the rank can begin its first group.


class Piece(NamedTuple):
    group: int
    rows: range


class Assignment(NamedTuple):
    by_rank: list[list[Piece]]
    ends_s: list[float]  # 0 for a rank with no work.

    @property
    def seconds(self) -> float:
        return max(self.ends_s)


def assign(groups: Sequence[Work], speeds: Sequence[Speed]) -> Assignment:
    """Whole groups, unless splitting them is clearly faster. A slow rank may get nothing."""
    whole = _whole(groups, speeds)
    safe_s = [max(end_s, (1 - MARGIN) * whole.seconds) for end_s in whole.ends_s]

    def within(limit_s: float) -> Assignment | None:
        return _split(groups, speeds, [min(limit_s, own_s) for own_s in safe_s])

    low, high = 0.0, (1 - LEAST_GAIN) * whole.seconds
    if len(speeds) == 1 or not within(high):
        return whole
    for _ in range(_BISECTIONS):
        limit_s = (low + high) / 2
        low, high = (low, limit_s) if within(limit_s) else (limit_s, high)
    return within(high) or whole


def idle_seconds(*assignments: Assignment) -> list[float]:
    """How long each rank waits for the last. The assignments' times count from the same start."""
    ends_s = [max(own) for own in zip(*(each.ends_s for each in assignments), strict=True)]
    return [max(ends_s) - end_s for end_s in ends_s]


def _whole(groups: Sequence[Work], speeds: Sequence[Speed]) -> Assignment:
    """Longest processing time first: each group goes to the rank that would finish it soonest."""
    found = Assignment([[] for _ in speeds], [0.0] * len(speeds))
    # The last bit of a plain sum depends on Python's version, and could break a tie differently.
    costs = [prompt + math.fsum(rows) for prompt, rows in groups]
    for group in sorted(range(len(groups)), key=lambda group: -costs[group]):
        end_s, rank = min(
            ((found.ends_s[rank] or start_s) + token_s * costs[group], rank)
            for rank, (token_s, start_s) in enumerate(speeds)
            if token_s < math.inf
        )
        found.by_rank[rank].append(Piece(group, range(len(groups[group].rows))))
        found.ends_s[rank] = end_s
    for pieces in found.by_rank:
        pieces.sort(key=lambda piece: piece.group)
    return found


def _split(
    groups: Sequence[Work], speeds: Sequence[Speed], limits_s: list[float]
) -> Assignment | None:
    """Each rank, from the fastest, takes the next rows for as long as it stays in its limit."""
    found = Assignment([[] for _ in speeds], [0.0] * len(speeds))
    group, first = 0, 0
    for rank in sorted(range(len(speeds)), key=lambda rank: speeds[rank].token_s):
        token_s, end_s = speeds[rank]
        while group < len(groups) and token_s < math.inf:
            prompt, rows = groups[group]
            end_s += token_s * prompt
            last = first
            while last < len(rows) and end_s + token_s * rows[last] <= limits_s[rank]:
                end_s += token_s * rows[last]
                last += 1
            if last > first:
                found.by_rank[rank].append(Piece(group, range(first, last)))
                found.ends_s[rank] = end_s
            if last < len(rows):
                first = last
                break
            group, first = group + 1, 0
    return found if group == len(groups) else None
