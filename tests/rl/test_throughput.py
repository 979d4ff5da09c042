"""Who has work in which step, where the ranks' true seconds per token are known."""

import pytest

from mlxcluster.rl.balancing import Speed, Work, assign, idle_seconds
from mlxcluster.rl.throughput import Throughput

GROUP, TIED = Work(270, [40] * 8), Work(0, [0] * 8)
STEPS = range(1, 200)


def rows_by_step(token_s_at, benchmarks_at, groups_at=lambda _: [GROUP] * 2):
    """Of the ranks beside a first one that takes 1 second a token."""
    throughput, found = Throughput([1, *benchmarks_at(0)], adapts=True), {}
    for step in STEPS:
        groups = groups_at(step)
        assigned = assign(groups, [*map(Speed, throughput.token_seconds())])
        by_rank = throughput.with_trials(assigned.by_rank, groups, idle_seconds(assigned))
        rows = [sum(len(x.rows) for x in pieces if groups[x.group] is GROUP) for pieces in by_rank]
        for rank, token_s in enumerate([1, *token_s_at(step)]):
            throughput.observe(rank, token_s if rows[rank] else None)
            if throughput.wants_benchmark(rank):
                throughput.observe_benchmark(rank, [1, *benchmarks_at(step)][rank])
        found[step] = rows[1:]
    return found


def busy(found):
    return [step for step, rows in found.items() if rows[0]]


def idle(found):
    return [step for step, rows in found.items() if not rows[0]]


def test_a_rank_that_is_slow_for_reasons_unseen_is_tried_ever_less_often():
    found = rows_by_step(lambda _: [1000], lambda _: [1])
    assert {step: found[step] for step in busy(found)} == {
        1: [8],
        2: [1],
        10: [1],
        42: [1],
        170: [1],
    }


@pytest.mark.parametrize(("first", "count", "share"), [(4.2, 2, 2), (1000, 4, 8)])
def test_a_slow_first_measurement_costs_no_idle_step(first, count, share):
    found = rows_by_step(
        lambda step: [first if step == 1 else 3], lambda _: [3], lambda _: [GROUP] * count
    )
    assert (idle(found), found[3]) == ([], [share])


def test_ranks_that_all_warm_up_slowly_are_not_judged_by_each_other():
    found = rows_by_step(
        lambda step: [30 if step == 1 else 1] * 2, lambda _: [1, 1], lambda _: [GROUP] * 3
    )
    assert [found[step] for step in (1, 2, 3)] == [[8, 8], [1, 1], [8, 8]]


@pytest.mark.parametrize("small", [1, 2])
def test_a_step_that_is_too_small_for_a_rank_does_not_use_up_its_trial(small):
    found = rows_by_step(
        lambda step: [9 if step <= 2 else 3],
        lambda _: [3],
        lambda step: [GROUP, TIED] if step == small else [GROUP] * 4,
    )
    assert (idle(found), found[4]) == ([small], [8])


def test_each_slow_spell_idles_a_rank_for_as_short_a_time():
    found = rows_by_step(lambda step: [4.2 if step % 100 in (21, 22) else 3], lambda _: [3])
    assert idle(found) == [*range(23, 31), *range(123, 131)]


def test_a_rank_that_its_hardware_underrates_gets_to_show_it():
    found = rows_by_step(lambda _: [1], lambda _: [3.7])
    assert [found[step] for step in (1, 2, 3)] == [[0], [1], [8]]


@pytest.mark.parametrize(("token_s", "count"), [(2, 1), (3, 1), (4, 2)])
def test_a_rank_is_never_tried_where_one_row_would_hold_up_the_step(token_s, count):
    found = rows_by_step(
        lambda _: [token_s], lambda s: [token_s if s else 50], lambda _: [GROUP] * count
    )
    assert not busy(found)


@pytest.mark.parametrize("tied", [[], [TIED]])
def test_a_slow_machine_holds_up_no_step_and_is_noticed_once_it_is_fast(tied):
    def token_s_at(step):
        return [1000 if step < 100 else 1]

    found = rows_by_step(token_s_at, token_s_at, lambda _: [GROUP, GROUP, *tied])
    assert (busy(found), found[170]) == ([*range(169, 200)], [8])
