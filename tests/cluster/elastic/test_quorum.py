"""The rule for who goes on, over every split of small fleets."""

import itertools

import pytest

from mlxcluster.cluster.elastic import quorum
from mlxcluster.cluster.elastic.quorum import NodeInfo, Status, Term, View


def view(epoch, nodes, lead=None):
    return View(epoch, [NodeInfo(node, "", 0, (), node == lead) for node in nodes])


def goes_on(side, last, gone="", pending=()):
    statuses = [Status(NodeInfo(node, "", 0, ()), "seeking", last, pending) for node in side]
    return quorum.may_go_on(statuses, set(gone), last)


@pytest.mark.parametrize(
    ("members", "lead", "gone", "side", "expected"),
    [
        ("abc", None, "", "bc", True),
        ("abc", None, "", "a", False),
        ("abcd", None, "", "ab", True),
        ("abcd", None, "", "cd", False),
        ("abcd", "d", "", "cd", True),
        ("abcd", "d", "", "ab", False),
        ("ab", None, "a", "b", True),
        ("abc", None, "a", "b", True),
        ("abc", None, "a", "c", False),
        ("abc", None, "", "axy", False),  # Newcomers have no vote.
    ],
)
def test_a_majority_goes_on_or_the_half_with_the_leader(members, lead, gone, side, expected):
    assert goes_on(side, view(0, members, lead), gone) == expected


def test_of_two_sides_exactly_one_goes_on():
    for size in range(1, 7):
        nodes = "abcdef"[:size]
        for lead, places in itertools.product(nodes, itertools.product("LRx", repeat=size)):
            left, right, gone = (
                [node for node, place in zip(nodes, places, strict=True) if place == where]
                for where in "LRx"
            )
            last = view(0, nodes, lead)
            assert goes_on(left, last, gone) + goes_on(right, last, gone) == bool(left or right)


def test_a_rendezvous_that_was_cut_short_binds_those_who_noted_it():
    """abc may have gone on as a group, of which ab would be a majority. So cde must not."""
    last, maybe = view(0, "abcde"), view(1, "abc")
    assert goes_on("cde", last)
    assert not goes_on("cde", last, pending=[maybe])
    assert goes_on("bcd", last, pending=[maybe])
    assert goes_on("cde", last, gone="ab", pending=[maybe])


def after(last, side, gone=""):
    """The statuses of a side that has gone on from `last`."""
    seekers = [Status(NodeInfo(node, "", 0, ()), "seeking", last) for node in side]
    committed = quorum.next_view(seekers, gone, last)
    return [Status(status.info, "working", committed) for status in seekers]


@pytest.mark.parametrize(
    ("members", "gone", "side", "expected"),
    [
        ("ab", "", "b", True),
        ("abcd", "", "cd", True),
        ("abc", "a", "c", True),
        ("abc", "", "c", False),
        ("abc", "", "cx", False),
        ("ab", "ab", "x", False),
    ],
)
def test_only_a_whole_half_may_fork(members, gone, side, expected):
    assert quorum.holds_half(side, view(0, members), gone) == expected


def test_a_side_tells_a_rival_from_a_node_that_it_has_left_behind():
    start = view(0, "abcd")
    [a, _], [c, _] = after(start, "ab"), after(start, "cd")
    stalled = Status(c.info, "working", start)
    assert quorum.are_rivals(a, c) and quorum.are_rivals(c, a)
    assert not quorum.are_rivals(a, stalled) and not quorum.are_rivals(stalled, a)
    assert quorum.newest([a, c]) == quorum.newest([c, a])  # Though their epochs are equal.

    # All who were there have since been replaced.
    [x] = after(after(a.committed, "ax")[0].committed, "x", gone="a")
    assert {missing.info.node for missing in x.committed.missing} == {*"bcd"}
    assert quorum.are_rivals(x, c)
    assert x.committed.succeeds(Term("c", 0)) and x.committed.succeeds(Term("b", 1))
    assert not x.committed.succeeds(Term("c", 1))
