"""Stale dp, edp and diloco: each against a replay of its rule in plain torch."""

import copy
import threading
import weakref
from collections import Counter, deque

import numpy as np
import pytest
import torch

from mlxcluster.algorithms.compression import Int8, TopK
from mlxcluster.algorithms.diloco import OuterStep
from mlxcluster.algorithms.settings import ParallelSettings
from tests.algorithms import toy
from tests.algorithms.toy import TRAINABLE, Oracle, examples_of, on_fleet
from tests.support.ranks import on_ranks

STALE = [{}, {"parallel": "fsdp", "fsdp_stage": 0}, {"parallel": "fsdp", "fsdp_stage": 1}]


@pytest.mark.parametrize("way", STALE)
def test_a_stale_gradient_is_applied_exactly_the_bound_later(way):
    rank, weights = on_fleet(lambda r: (r.train(8), r.whole()), staleness_bound=2, **way)[0]
    oracle, queue = Oracle(), deque()
    for step in range(1, 9):
        queue.append(oracle.gradient(examples_of(step, 7))[1])
        if len(queue) > 2:
            oracle.apply(queue.popleft())
    for grads in queue:
        oracle.apply(grads)
    oracle.check(weights)
    assert rank.metric("staleness") == [0, 1, 2, 2, 2, 2, 2, 2]


def test_a_rank_runs_ahead_of_a_stuck_one_by_the_bound_and_no_more():
    is_ahead, ranks, reached = threading.Event(), {}, []

    def work(rank):
        ranks[rank.group.rank], batch = rank, rank.batch

        def watched(step, *rest):
            if (rank.group.rank, step) == (0, 4):
                is_ahead.set()
            if (rank.group.rank, step) == (1, 1):
                assert is_ahead.wait(20)
                threading.Event().wait(0.2)
                reached.append(ranks[0].taken[-1][0])
            return batch(step, *rest)

        rank.batch = watched
        rank.train(8)

    on_fleet(work, toy.MIXED[:2], staleness_bound=3)
    assert reached == [1 + 3]


def test_applied_gradients_are_freed():
    def work(rank):
        compute, made, alive = rank.algorithm.gradient_sums, [], []

        def watched(*inputs):
            alive.append(sum(ref() is not None for ref in made))
            made.append(weakref.ref((sums := compute(*inputs)).grads["embed"]))
            return sums

        rank.algorithm.gradient_sums = watched
        rank.train(12)
        return max(alive)

    assert max(on_fleet(work, ["torch", "torch"], staleness_bound=2)) <= 3


def test_edp_applies_each_batch_once_down_weighted_by_its_staleness():
    results = on_fleet(
        lambda rank: (rank.train(20), rank.whole()), parallel="edp", staleness_bound=99
    )
    rank, weights = results[0]
    queues = [deque(step for step, _ in r.taken) for r, _ in results]
    assert sorted(step for queue in queues for step in queue) == list(range(1, 21))
    oracle, versions = Oracle(), []
    for worker, staleness in zip(rank.metric("worker"), rank.metric("staleness"), strict=True):
        versions.append(copy.deepcopy(oracle))
        _, grads = versions[-1 - staleness].gradient(examples_of(queues[worker].popleft(), 7))
        oracle.apply(grads, trust=1 / (1 + staleness))
    oracle.check(weights)
    assert max(rank.metric("staleness")) > 0


def test_edp_goes_on_without_a_stuck_rank_and_drops_what_it_sends_too_late():
    has_job, others_are_done = threading.Event(), threading.Event()

    def work(rank):
        batch = rank.batch

        def watched(step, *rest):
            if rank.group.rank == 1:
                has_job.set()
                assert others_are_done.wait(20)
            assert has_job.wait(20)
            if step == 12:
                others_are_done.set()
            return batch(step, *rest)

        rank.batch = watched
        return rank.train(12)

    ranks = on_fleet(work, toy.MIXED[:2], parallel="edp", staleness_bound=3)
    assert max(ranks[0].metric("staleness")) <= 3
    assert sum(ranks[0].metric("dropped")) >= 1
    assert Counter(ranks[0].metric("worker"))[0] >= 11
    assert {step for step, _ in ranks[0].taken} >= set(range(1, 13)) - {ranks[1].taken[0][0]}


def test_diloco_is_local_steps_and_then_torch_s_nesterov():
    options = {"parallel": "diloco", "local_steps": 3, "batch_size": 8, "balance": False}
    ranks = on_fleet(lambda rank: rank.train(6), toy.MIXED[:2], **options)
    shared, workers = Oracle(), [Oracle(), Oracle()]
    outer = torch.optim.SGD(shared.trained, lr=0.7, momentum=0.9, nesterov=True)
    for steps in ((1, 2, 3), (4, 5, 6)):
        tokens = np.zeros(2)
        for i, worker in enumerate(workers):
            for mine, start in zip(worker.trained, shared.trained, strict=True):
                mine.data.copy_(start)
            for examples in (examples_of(step, 8)[4 * i : 4 * i + 4] for step in steps):
                worker.step(examples)
                tokens[i] += toy.MASKS[examples].sum()
        for j, start in enumerate(shared.trained):
            ends = (w.trained[j] * n / tokens.sum() for w, n in zip(workers, tokens, strict=True))
            start.grad = (start - sum(ends)).detach()
        outer.step()
    first, second = ({n: r.xp.to_host(r.state.params[n]) for n in TRAINABLE} for r in ranks)
    shared.check(first)
    assert all((first[name] == second[name]).all() for name in TRAINABLE)


@pytest.mark.parametrize(
    "way",
    [
        {"staleness_bound": 2},
        {"parallel": "edp"},
        {"parallel": "diloco", "local_steps": 5, "compress": "int8"},
        {"parallel": "diloco", "local_steps": 5, "compress": "topk", "topk_fraction": 0.25},
    ],
    ids=str,
)
def test_they_converge(way):
    def work(rank):
        return rank.validate(14)["loss"], rank.train(60).validate(14)["loss"]

    options = {"optimizer": "adamw", "lr": 0.03, "batch_size": 12, "outer_momentum": 0.5}
    before, after = on_fleet(work, **options, **way)[0]
    assert after < before / 4


@pytest.mark.parametrize("compress", ["int8", "topk"])
def test_what_compression_leaves_out_is_sent_later(compress):
    moves = np.random.default_rng(0).normal(size=(2, 3000)).astype("float32")
    settings = ParallelSettings(
        parallel="diloco", compress=compress, topk_fraction=0.1, outer_lr=1, outer_momentum=0
    )

    def work(group):
        step, weights = OuterStep(settings, group), {"w": np.zeros(3000, "float32")}
        for i in range(21):  # One move, and then none.
            reached = {"w": weights["w"] + moves[group.rank] * (i == 0)}
            sent_before = group.bytes_sent
            weights, _ = step(weights, reached, {"w": 0 * moves[0]}, weight=1 + 2 * group.rank)
        return weights["w"], group.bytes_sent - sent_before

    for weights, sent in on_ranks(2, work):
        np.testing.assert_allclose(weights, (moves[0] + 3 * moves[1]) / 4, atol=1e-4)
        assert sent < 0.3 * moves[0].nbytes


@pytest.mark.parametrize("codec", [Int8(), TopK(1.0)])
@pytest.mark.parametrize("values", [[], [0, 0], [1e-30], [3, -127] * 300])
def test_codecs_take_any_vector(codec, values):
    x = np.float32(values)
    np.testing.assert_allclose(codec.decode(codec.encode(x), x.size), x, rtol=0.01)
