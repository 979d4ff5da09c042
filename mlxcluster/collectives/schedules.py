"""Who sends which part of a buffer to whom, as plain data that needs no network to check.

An all-reduce is a reduce-scatter and then an all-gather. Each part is reduced on one rank and
copied to the rest, so all end with the same bits, and each sends 2(n-1)/n of the buffer.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

NOTHING = slice(0, 0)
# Above this, bandwidth counts for more than rounds, and the ring needs only its neighbours.
RING_BYTES = 1 << 22


class Round(NamedTuple):
    """What one rank does in one round. Either half may be absent."""

    send_to: int | None
    send: slice
    receive_from: int | None
    receive: slice
    # In a reduce-scatter: whether inputs travel rather than partial results,
    inputs_travel: bool = False
    # and whether what arrives is the first to be combined with this rank's input for that part.
    first: bool = False


class Schedule(NamedTuple):
    scatter: list[Round]
    own: slice  # The part whose total this rank then holds.
    gather: list[Round]


@functools.lru_cache(maxsize=512)
def choose(
    rank: int, order: tuple[int, ...], elements: int, item_bytes: int, even_links: bool
) -> Schedule:
    """`order` is the ranks around the ring. With `even_links`, any pair is as fast as those."""
    size = len(order)
    parts = split(elements, size)
    if even_links and item_bytes == 2:  # Partial sums would have to travel in float32.
        gather = ring_all_gather(rank, order, parts)
        return Schedule(pairwise_reduce_scatter(rank, parts), parts[rank], gather)
    if even_links and size.bit_count() == 1 and elements * item_bytes <= RING_BYTES:
        return halving_doubling(rank, size, elements)
    scatter = ring_reduce_scatter(rank, order, parts)
    return Schedule(scatter, parts[rank], ring_all_gather(rank, order, parts))


def split(elements: int, parts: int) -> list[slice]:
    """Consecutive slices whose sizes differ by at most one, as `numpy.array_split` cuts."""
    size, larger = divmod(elements, parts)
    return consecutive([size + (i < larger) for i in range(parts)])


def consecutive(sizes: Sequence[int]) -> list[slice]:
    slices, start = [], 0
    for size in sizes:
        slices.append(slice(start, start := start + size))
    return slices


def ring_reduce_scatter(rank: int, order: Sequence[int], parts: Sequence[slice]) -> list[Round]:
    """n-1 rounds, between neighbours only (Patarasuk and Yuan, 2009)."""
    right, *lefts = _around(rank, order)
    return [
        Round(right, parts[lefts[i + 1]], lefts[1], parts[lefts[i + 2]], i == 0, True)
        for i in range(len(order) - 1)
    ]


def ring_all_gather(rank: int, order: Sequence[int], parts: Sequence[slice]) -> list[Round]:
    right, *lefts = _around(rank, order)
    return [
        Round(right, parts[lefts[i]], lefts[1], parts[lefts[i + 1]]) for i in range(len(order) - 1)
    ]


def pairwise_reduce_scatter(rank: int, parts: Sequence[slice]) -> list[Round]:
    """Each part's inputs go straight to its owner, in n-1 rounds."""
    size = len(parts)
    return [
        Round((to := (rank + i) % size), parts[to], (rank - i) % size, parts[rank], True, i == 1)
        for i in range(1, size)
    ]


def halving_doubling(rank: int, size: int, elements: int) -> Schedule:
    """2 log n rounds, when n is a power of two (Rabenseifner, 2004)."""
    own, scatter = slice(0, elements), list[Round]()
    for bit in (size >> i for i in range(1, size.bit_length())):
        middle = (own.start + own.stop) // 2
        halves = slice(own.start, middle), slice(middle, own.stop)
        own, theirs = halves[::-1] if rank & bit else halves
        scatter.append(Round(rank ^ bit, theirs, rank ^ bit, own, not scatter, not scatter))
    gather = [Round(r.send_to, r.receive, r.send_to, r.send) for r in reversed(scatter)]
    return Schedule(scatter, own, gather)


def tree_broadcast(rank: int, size: int, elements: int, root: int) -> list[Round]:
    """A binomial tree: the number of ranks that hold the buffer doubles in each round."""
    whole, place = slice(0, elements), (rank - root) % size
    rounds = []
    for holders in (1 << i for i in range((size - 1).bit_length())):
        if place < holders and place + holders < size:
            rounds.append(Round((rank + holders) % size, whole, None, NOTHING))
        elif holders <= place < 2 * holders:
            rounds.append(Round(None, NOTHING, (rank - holders) % size, whole))
    return rounds


def chain_broadcast(
    rank: int, order: Sequence[int], pieces: Sequence[slice], root: int
) -> list[Round]:
    """Along the ring, each rank passing on one piece while it receives the next."""
    right, _, left, *_ = _around(rank, order)
    sends = [NOTHING, *pieces] if right != root else [NOTHING] * (len(pieces) + 1)
    receives = [*pieces, NOTHING] if rank != root else [NOTHING] * (len(pieces) + 1)
    return [
        Round(None if send is NOTHING else right, send, None if get is NOTHING else left, get)
        for send, get in zip(sends, receives, strict=True)
    ]


def _around(rank: int, order: Sequence[int]) -> list[int]:
    """The right neighbour, then this rank and those to its left, all the way back to it."""
    place = order.index(rank)
    return [order[(place - i) % len(order)] for i in range(-1, len(order) + 1)]
