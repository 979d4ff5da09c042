"""Assignments against their definition, and against the optimum found by brute force."""

import itertools
import random

import pytest

from mlxcluster.rl.balancing import Piece, Speed, Work, assign
from mlxcluster.rl.throughput import overlapped, sampling_speeds


def seconds(pieces, groups, speed):
    work = sum(groups[g].prompt + sum(groups[g].rows[r] for r in rows) for g, rows in pieces)
    return speed.start_s + speed.token_s * work if pieces else 0


def fleet(rng, most_groups=6, most_rows=8, most_ranks=5):
    groups = [
        Work(
            rng.choice([0, 5, 300]), [rng.randint(0, 64) for _ in range(rng.randint(1, most_rows))]
        )
        for _ in range(rng.randint(0, most_groups))
    ]
    token_seconds = [rng.choice([1, 1, 1.5, 3, 50]) for _ in range(rng.randint(1, most_ranks))]
    return groups, [Speed(token_s, token_s * rng.choice([0, 100])) for token_s in token_seconds]


def test_every_row_is_assigned_once_and_no_rank_makes_the_fastest_later():
    for rng in map(random.Random, range(300)):
        groups, speeds = fleet(rng)
        found = assign(groups, speeds)
        assigned = sorted((g, r) for pieces in found.by_rank for g, rows in pieces for r in rows)
        assert assigned == [
            (g, r) for g, group in enumerate(groups) for r in range(len(group.rows))
        ]
        ends = [seconds(*pair) for pair in zip(found.by_rank, itertools.repeat(groups), speeds)]
        assert found.ends_s == pytest.approx(ends)
        everything = [Piece(g, range(len(group.rows))) for g, group in enumerate(groups)]
        assert found.seconds <= min(seconds(everything, groups, w) for w in speeds) + 1e-9


def test_an_assignment_is_close_to_the_best_of_all():
    ratios = []
    for rng in map(random.Random, range(60)):
        groups, speeds = fleet(rng, 2, 3, 3)
        rows = [(g, r) for g, group in enumerate(groups) for r in range(len(group.rows))]

        def last_end(owners, groups=groups, speeds=speeds, rows=rows):
            by_rank = [{} for _ in speeds]
            for owner, (g, r) in zip(owners, rows, strict=True):
                by_rank[owner].setdefault(g, []).append(r)
            return max(seconds(by_rank[i].items(), groups, w) for i, w in enumerate(speeds))

        if best := min(map(last_end, itertools.product(range(len(speeds)), repeat=len(rows)))):
            ratios.append(assign(groups, speeds).seconds / best)
    assert sum(ratios) / len(ratios) < 1.03


def test_groups_stay_whole_unless_splitting_pays():
    group = Work(20, [40] * 8)
    assert assign([group] * 2, [Speed(1)] * 2).by_rank == [
        [Piece(0, range(8))],
        [Piece(1, range(8))],
    ]
    slow, fast = assign([group], [Speed(3), Speed(1)]).by_rank
    assert (fast, slow) == ([Piece(0, range(7))], [Piece(0, range(7, 8))])


@pytest.mark.parametrize("prompt", [270, 358])
def test_a_speed_that_is_misjudged_by_a_quarter_splits_no_group(prompt):
    groups = [Work(prompt, [40] * 8)] * 4
    for slow_token_s in (2.4, 3, 3.8):
        by_rank = assign(groups, [Speed(1), Speed(slow_token_s)]).by_rank
        assert [[len(piece.rows) for piece in pieces] for pieces in by_rank] == [[8, 8, 8], [8]]


def test_an_idle_rank_takes_the_rows_that_it_will_surely_finish_in_time():
    groups = [Work(270, [40] * 8)] * 2  # The fast one alone ends at 1180.
    for slow_token_s, rows in {3: [2], 3.4: [1], 3.6: []}.items():  # Ends at 1050, 1054 and 1116.
        _, slow = assign(groups, [Speed(1), Speed(slow_token_s)]).by_rank
        assert [len(piece.rows) for piece in slow] == rows


def test_with_a_lag_one_rank_samples_while_the_other_learns():
    group = [Work(400, [40] * 8)]
    sampling, learning = overlapped(group, group, sampling_speeds([1, 1], 64), [2.4, 2.4])
    assert [bool(pieces) for pieces in sampling.by_rank] == [True, False]
    assert [bool(pieces) for pieces in learning.by_rank] == [False, True]


def test_with_a_lag_a_slow_rank_that_seems_better_at_sampling_does_not_get_it_all():
    groups = [Work(400, [40] * 8)] * 4
    sampling, learning = overlapped(groups, groups, sampling_speeds([1, 2.4], 64), [2.7, 8.1])
    assert [len(pieces) for pieces in sampling.by_rank] == [4, 0]
    assert [len(pieces) for pieces in learning.by_rank] == [3, 1]
