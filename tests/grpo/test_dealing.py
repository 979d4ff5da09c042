"""Hands against their plain meaning, and against the best of all possible ones."""

import itertools
import random

import pytest

from applications.grpo.dealing import Piece, Work, Worker, deal
from applications.grpo.paces import overlapped, samplers


def seconds(hand, groups, worker):
    work = sum(groups[g].prompt + sum(groups[g].rows[r] for r in rows) for g, rows in hand)
    return worker.start_s + worker.pace * work if hand else 0


def fleet(rng, most_groups=6, most_rows=8, most_workers=5):
    groups = [
        Work(
            rng.choice([0, 5, 300]), [rng.randint(0, 64) for _ in range(rng.randint(1, most_rows))]
        )
        for _ in range(rng.randint(0, most_groups))
    ]
    paces = [rng.choice([1, 1, 1.5, 3, 50]) for _ in range(rng.randint(1, most_workers))]
    return groups, [Worker(pace, pace * rng.choice([0, 100])) for pace in paces]


def test_every_row_is_dealt_once_and_no_worker_makes_the_fastest_later():
    for rng in map(random.Random, range(300)):
        groups, workers = fleet(rng)
        found = deal(groups, workers)
        dealt = sorted((g, r) for hand in found.hands for g, rows in hand for r in rows)
        assert dealt == [(g, r) for g, group in enumerate(groups) for r in range(len(group.rows))]
        ends = [seconds(*pair) for pair in zip(found.hands, itertools.repeat(groups), workers)]
        assert found.ends_s == pytest.approx(ends)
        everything = [Piece(g, range(len(group.rows))) for g, group in enumerate(groups)]
        assert found.seconds <= min(seconds(everything, groups, w) for w in workers) + 1e-9


def test_a_deal_is_close_to_the_best_of_all():
    ratios = []
    for rng in map(random.Random, range(60)):
        groups, workers = fleet(rng, 2, 3, 3)
        rows = [(g, r) for g, group in enumerate(groups) for r in range(len(group.rows))]

        def last_end(owners, groups=groups, workers=workers, rows=rows):
            hands = [{} for _ in workers]
            for owner, (g, r) in zip(owners, rows, strict=True):
                hands[owner].setdefault(g, []).append(r)
            return max(seconds(hands[i].items(), groups, w) for i, w in enumerate(workers))

        if best := min(map(last_end, itertools.product(range(len(workers)), repeat=len(rows)))):
            ratios.append(deal(groups, workers).seconds / best)
    assert sum(ratios) / len(ratios) < 1.03


def test_groups_stay_whole_unless_splitting_pays():
    group = Work(20, [40] * 8)
    assert deal([group] * 2, [Worker(1)] * 2).hands == [[Piece(0, range(8))], [Piece(1, range(8))]]
    slow, fast = deal([group], [Worker(3), Worker(1)]).hands
    assert (fast, slow) == ([Piece(0, range(7))], [Piece(0, range(7, 8))])


@pytest.mark.parametrize("prompt", [270, 358])
def test_a_pace_that_is_misjudged_by_a_quarter_splits_no_group(prompt):
    groups = [Work(prompt, [40] * 8)] * 4
    for slow_pace in (2.4, 3, 3.8):
        hands = deal(groups, [Worker(1), Worker(slow_pace)]).hands
        assert [[len(piece.rows) for piece in hand] for hand in hands] == [[8, 8, 8], [8]]


def test_an_idle_worker_takes_the_rows_that_it_will_surely_finish_in_time():
    groups = [Work(270, [40] * 8)] * 2  # The fast one alone ends at 1180.
    for slow_pace, rows in {3: [2], 3.4: [1], 3.6: []}.items():  # Ends at 1050, 1054 and 1116.
        _, slow = deal(groups, [Worker(1), Worker(slow_pace)]).hands
        assert [len(piece.rows) for piece in slow] == rows


def test_with_a_lag_one_rank_samples_while_the_other_learns():
    group = [Work(400, [40] * 8)]
    sampling, learning = overlapped(group, group, samplers([1, 1], 64), [2.4, 2.4])
    assert [bool(hand) for hand in sampling.hands] == [True, False]
    assert [bool(hand) for hand in learning.hands] == [False, True]


def test_with_a_lag_a_slow_rank_that_seems_better_at_sampling_does_not_get_it_all():
    groups = [Work(400, [40] * 8)] * 4
    sampling, learning = overlapped(groups, groups, samplers([1, 2.4], 64), [2.7, 8.1])
    assert [len(hand) for hand in sampling.hands] == [4, 0]
    assert [len(hand) for hand in learning.hands] == [3, 1]
