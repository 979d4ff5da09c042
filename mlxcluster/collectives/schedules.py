"""Who sends which part of a buffer to whom, as plain data that needs no network to check."""

from typing import NamedTuple


class Round(NamedTuple):
    """What one rank does in one round. Either half may be absent."""

    send_to: int | None
    send: slice
    receive_from: int | None
    receive: slice
    # Whether what arrives is combined with that part of the buffer, or replaces it.
    reduce: bool = False


def split(elements: int, parts: int) -> list[slice]:
    """Consecutive slices whose sizes differ by at most one, as `numpy.array_split` cuts."""
    size, larger = divmod(elements, parts)
    starts = [i * size + min(i, larger) for i in range(parts + 1)]
    return [slice(starts[i], starts[i + 1]) for i in range(parts)]


def ring_all_reduce(rank: int, size: int, elements: int) -> list[Round]:
    """Reduce-scatter, then all-gather (Patarasuk and Yuan, 2009).

    Each rank sends 2(n-1)/n of the buffer. Each part is reduced on one rank and copied to
    the rest, so all end with the same bits.
    """
    parts = split(elements, size)
    right, left = (rank + 1) % size, (rank - 1) % size
    return [
        Round(right, parts[(rank - i) % size], left, parts[(rank - i - 1) % size], i < size - 1)
        for i in range(2 * (size - 1))
    ]


def tree_broadcast(rank: int, size: int, elements: int, root: int) -> list[Round]:
    """A binomial tree: the number of ranks that hold the buffer doubles in each round."""
    whole, nothing = slice(0, elements), slice(0, 0)
    place = (rank - root) % size
    rounds = []
    for holders in (1 << i for i in range((size - 1).bit_length())):
        if place < holders and place + holders < size:
            rounds.append(Round((rank + holders) % size, whole, None, nothing))
        elif holders <= place < 2 * holders:
            rounds.append(Round(None, nothing, (rank - holders) % size, whole))
    return rounds
