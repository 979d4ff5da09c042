"""The rule for who goes on, over every split of small fleets."""

import itertools

import pytest

from mlxcluster.cluster.survival import quorum
from mlxcluster.cluster.survival.quorum import Card, Status, View


def view(epoch, nodes, lead=None):
    return View(epoch, [Card(node, "", 0, (), node == lead) for node in nodes])


def goes_on(side, last, gone="", pending=()):
    statuses = [Status(Card(node, "", 0, ()), "seeking", last, pending) for node in side]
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


def test_a_meeting_that_was_cut_short_binds_those_who_noted_it():
    """abc may have gone on as a group, of which ab would be a majority. So cde must not."""
    last, maybe = view(0, "abcde"), view(1, "abc")
    assert goes_on("cde", last)
    assert not goes_on("cde", last, pending=[maybe])
    assert goes_on("bcd", last, pending=[maybe])
    assert goes_on("cde", last, gone="ab", pending=[maybe])
