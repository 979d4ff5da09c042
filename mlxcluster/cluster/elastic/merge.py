"""The message that both sides log when a partition heals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

FORECAST = "The other half may go on too. When they meet again, the one that is further along wins."


class Side(NamedTuple):
    """One rank's history, as it enters a new group."""

    # Its last committed step, if it has one.
    step: int | None
    # The view whose state it last held. Empty for a process that has only read a checkpoint.
    nodes: Sequence[str]


def losers(sides: Sequence[Side], nodes: Sequence[str], winner: int) -> list[int]:
    """The ranks whose history diverged from the winner's, the furthest along first."""

    def was_apart(rank: int) -> bool:
        mine, theirs = sides[rank].nodes, sides[winner].nodes
        return bool(mine or theirs) and not (nodes[rank] in theirs and nodes[winner] in mine)

    others = (rank for rank, side in enumerate(sides) if rank != winner and side.step is not None)
    return sorted(filter(was_apart, others), key=lambda rank: -(sides[rank].step or 0))


def verdict(sides: Sequence[Side], winner: int, loser: int, name: Callable[[int], str]) -> str:
    ahead, behind = sides[winner].step, sides[loser].step
    if ahead == behind:
        how = f"Both are at step {ahead}, and {name(winner)} wins the tie"
    else:
        how = f"{name(winner)} is further along and wins, at step {ahead} against {behind}"
    return f"{name(winner)} and {name(loser)} have met again. {how}."
