"""Schedules played out on sets of contributors, with no network."""

import random

import pytest

from mlxcluster.collectives import schedules


def play(rounds_by_rank, buffers, combine):
    for rounds in zip(*rounds_by_rank, strict=True):
        sent = {
            (rank, r.send_to): (r.send, buffers[rank][r.send])
            for rank, r in enumerate(rounds)
            if r.send_to is not None
        }
        for rank, r in enumerate(rounds):
            if r.receive_from is not None:
                part, values = sent.pop((r.receive_from, rank))
                assert part == r.receive
                buffers[rank][part] = map(combine, buffers[rank][part], values)
        assert not sent


@pytest.mark.parametrize("size", [*range(2, 10), 16, 33])
@pytest.mark.parametrize(
    ("item_bytes", "even"), [(4, True), (2, True), (1 << 22, True), (4, False)]
)
def test_every_rank_ends_with_each_ranks_input_once(size, item_bytes, even):
    order, elements = tuple(random.Random(size).sample(range(size), size)), 21
    plans = [schedules.choose(rank, order, elements, item_bytes, even) for rank in range(size)]
    buffers = [[[rank]] * elements for rank in range(size)]
    play([plan.scatter for plan in plans], buffers, lambda mine, theirs: sorted(mine + theirs))
    play([plan.gather for plan in plans], buffers, lambda _, theirs: theirs)
    assert buffers == [[list(range(size))] * elements] * size
    for rank, plan in enumerate(plans if not even else ()):
        right = order[(order.index(rank) + 1) % size]
        assert {r.send_to for r in plan.scatter + plan.gather} == {right}


def test_few_rounds_for_a_small_array_and_the_ring_for_a_large_one():
    small, large = (schedules.choose(0, tuple(range(16)), n, 4, True) for n in (1 << 16, 1 << 22))
    assert (len(small.scatter), len(large.scatter)) == (4, 15)
