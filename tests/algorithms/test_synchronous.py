"""The synchronous algorithms on mixed ranks, against one process of plain torch."""

import re
from dataclasses import replace

import numpy as np
import pytest

from mlxcluster.algorithms import Source
from mlxcluster.algorithms.pipeline import one_forward_one_backward
from mlxcluster.algorithms.shares import Shares
from mlxcluster.errors import InputError
from mlxcluster.models.segments import Output, Segment, Tensor
from tests.algorithms import toy
from tests.algorithms.toy import MODEL, TENSORS, TRAINABLE, Oracle, examples_of, on_fleet
from tests.support.ranks import on_ranks

WAYS = {
    "dp": {},
    **{f"fsdp-{stage}": {"parallel": "fsdp", "fsdp_stage": stage} for stage in range(4)},
    **{name: {"parallel": name} for name in ("syncps", "mp", "pipeline", "ep")},
}
every_way = pytest.mark.parametrize("way", WAYS)


@pytest.mark.sampled(optimizer=["sgd"])  # Adam would hide a gradient of the wrong scale.
@pytest.mark.parametrize(
    ("optimizer", "lr", "backends"),
    [("sgd", 0.5, toy.WITH_GPUS), ("adamw", 0.02, toy.MIXED)],
)
@every_way
def test_three_mixed_ranks_give_one_process_s_losses_and_weights(way, optimizer, lr, backends):
    def work(rank):
        return rank.train(10), rank.whole(), rank.validate(17)

    results = on_fleet(work, backends, optimizer=optimizer, lr=lr, **WAYS[way])
    oracle = Oracle(optimizer, lr)
    losses, norms = zip(*(oracle.step(examples_of(step, 7)) for step in range(1, 11)), strict=True)
    assert min(norms) < toy.CLIP < max(norms), "some steps must be clipped, and some not"
    oracle.check(results[0][1])
    for rank, _, validation in results:
        np.testing.assert_allclose(rank.metric("loss"), losses, atol=1e-5)
        np.testing.assert_allclose(rank.metric("grad_norm"), norms, atol=1e-5)
        assert validation["loss"] == pytest.approx(oracle.gradient(range(17))[0], abs=1e-5)
        by_layer = rank.updates[-1].layer_norms
        assert np.linalg.norm(list(by_layer.values())) == pytest.approx(norms[-1], abs=1e-5)
        assert by_layer["experts.4"] == 0 < by_layer["dense.0"]


@pytest.mark.parametrize(
    ("batch_size", "backends"), [(2, toy.MIXED), (9, toy.MIXED), (4, ["torch"])]
)
@every_way
def test_micro_batches_idle_ranks_and_a_lone_rank_change_nothing(way, batch_size, backends):
    options = {"batch_size": batch_size, "grad_accum": 2, **WAYS[way]}
    weights, oracle = on_fleet(lambda r: r.train(2).whole(), backends, **options)[0], Oracle()
    for step in (1, 2):
        oracle.step(examples_of(step, batch_size))
    oracle.check(weights)


def test_a_run_goes_on_under_each_algorithm_in_turn_at_other_sizes():
    source, oracle = Source(MODEL.initial, {}, 0), Oracle("adamw", 0.02)
    for step, way in enumerate(WAYS.values(), 1):

        def work(rank, source=source, step=step):
            rank.state = rank.algorithm.start(None if rank.group.rank else source)
            rank.state, _ = rank.algorithm.advance(rank.state, range(step, step + 1), rank)
            return rank.whole(), {kind: rank.whole(kind).get for kind in rank.state.moments}

        fleet = toy.MIXED[step % 2 :]
        weights, moments = on_fleet(work, fleet, optimizer="adamw", lr=0.02, **way)[0]
        source = Source(weights.get, moments, step)
        oracle.step(examples_of(step, 7))
    oracle.check(weights)


@pytest.mark.parametrize("way", ["fsdp-1", "fsdp-3", "pipeline", "ep", "syncps"])
def test_bfloat16_computes_in_half_and_keeps_the_state_in_float32(way):
    [rank, *others] = on_fleet(lambda rank: rank.train(3), dtype="bfloat16", **WAYS[way])
    oracle = Oracle()
    losses = [oracle.step(examples_of(step, 7))[0] for step in (1, 2, 3)]
    assert 1e-5 < np.abs(np.subtract(rank.metric("loss"), losses)).max() < 0.05
    for r in (rank, *others):
        assert {r.xp.dtype(x) for x in r.state.params.values()} <= {"float32"}
        assert {r.xp.dtype(x) for x in r.state.copies.values()} <= {"bfloat16"}


@pytest.mark.parametrize("way", ["fsdp-1", "fsdp-2", "fsdp-3", "syncps", "pipeline"])
def test_each_weight_is_updated_by_one_rank_only(way):
    ranks = on_fleet(lambda rank: rank.train(1), **WAYS[way])
    held = [sum(np.prod(x.shape) for x in rank.state.params.values()) for rank in ranks]
    assert sum(held) == (total := sum(TENSORS[name].size for name in TRAINABLE))
    if way.startswith("fsdp"):
        assert max(held) < 0.35 * total
    if way == "fsdp-3":
        assert not any(rank.state.copies or rank.setup.objective.frozen for rank in ranks)


def test_a_tied_tensor_has_the_same_bits_at_both_ends_of_a_pipeline():
    first, last = on_fleet(lambda rank: rank.train(5), toy.MIXED[:2], parallel="pipeline")
    assert first.state.params["embed"].tolist() == last.state.copies["embed"].tolist()


@pytest.mark.parametrize("way", ["dp", "fsdp-1", "fsdp-3", "syncps"])
def test_one_rank_s_nan_makes_every_rank_skip_and_name_it(way):
    def head(context, tensors, x):  # The loss stays finite.
        root = context.xp.sqrt(tensors["gain"] * 0 + (3 not in context.batch))
        return toy.head(context, tensors, x + root * 0)

    model = replace(MODEL, segments=[*MODEL.segments[:3], replace(MODEL.segments[3], forward=head)])
    results = on_fleet(lambda rank: (rank.train(1), rank.whole()), model=model, **WAYS[way])
    Oracle().check(results[0][1], atol=0)
    for rank, _ in results:
        assert [f"rank {r}" in rank.updates[0].skipped for r in range(3)] == [False, True, False]


def test_a_step_with_nothing_to_train_on_is_skipped_without_nan():
    for rank in on_fleet(lambda rank: rank.train(1), model=replace(MODEL, weight=lambda _: 0)):
        assert rank.updates[0].metrics == {"loss": 0, "grad_norm": 0}
        assert "no token" in rank.updates[0].skipped
        assert rank.state.updates == 0


@pytest.mark.parametrize("way", [*WAYS, "diloco", "edp"])
def test_buffers_become_the_weighted_mean_of_what_each_micro_batch_makes_of_them(way):
    def count(context, tensors, x):
        mean = np.average(context.batch, weights=toy.MASKS[context.batch].sum(1))
        return Output(x, buffers={"seen": tensors["seen"] * 0.5 + float(mean)})

    model = replace(
        MODEL,
        tensors=TENSORS | {"seen": Tensor((1,), "buffer")},
        segments=[*MODEL.segments[:2], Segment("count", ("seen",), count), *MODEL.segments[2:]],
        initial=(toy.START | {"seen": np.float32([4])}).get,
    )
    options = {
        "model": model,
        "grad_accum": 2,
        "local_steps": 1,
        **WAYS.get(way, {"parallel": way}),
    }
    expected = 2 + np.average(range(7), weights=toy.MASKS[:7].sum(1))
    for rank in on_fleet(lambda rank: rank.train(1), **options):
        assert rank.state.buffers["seen"].item() == pytest.approx(expected)


def test_a_slow_rank_gets_less_of_the_batch_and_the_result_stays():
    def work(rank):
        rank.delay_s = 0.01 * (rank.group.rank == 1)
        return rank.train(6), rank.whole()

    (fast, weights), (slow, _) = on_fleet(work, toy.MIXED[:2], batch_size=16)
    assert slow.taken[0][1] == 8 > slow.taken[-1][1] == 16 - fast.taken[-1][1]
    oracle = Oracle()
    for step in range(1, 7):
        oracle.step(examples_of(step, 16))
    oracle.check(weights)


def test_shares_follow_speed_but_not_noise():
    shares = Shares(18, 3)
    for example_seconds in ([1, 1.05, 1], [9, 1, 1], [1, 1, 0.97]):
        shares.observe(example_seconds)
    assert shares.counts == [6, 6, 6]
    for _ in range(3):
        shares.observe([1, 4, 1])
    assert [shares.of(rank) for rank in range(3)] == [range(8), range(8, 10), range(10, 18)]


def test_the_pipeline_runs_one_forward_one_backward():
    def moves(rank, count):
        return " ".join(f"{way[0]}{i}" for way, i in one_forward_one_backward(rank, 3, count))

    assert moves(0, 5) == "f0 f1 f2 b0 f3 b1 f4 b2 b3 b4"
    assert moves(2, 3) == "f0 b0 f1 b1 f2 b2"
    assert moves(0, 1) == "f0 b0"


@pytest.mark.parametrize(
    ("parallel", "segments", "message"),
    [("mp", MODEL.segments[:2], "has 2 for 3 ranks"), ("ep", MODEL.segments[:2], "has none")],
)
def test_a_model_that_cannot_be_split_that_way_is_refused(parallel, segments, message):
    with pytest.raises(InputError, match=message):
        on_fleet(id, model=replace(MODEL, segments=segments), parallel=parallel)


def test_ranks_with_different_models_are_told_which_tensor_differs():
    def work(group):
        gain = Tensor((), "frozen" if group.rank else "trainable")
        toy.Rank(group, model=replace(MODEL, tensors=TENSORS | {"gain": gain}))

    for error in on_ranks(2, work, backends=["torch"] * 2, raises=True):
        assert re.search(r"the tensor gain: rank 0 .* has trainable, .* has frozen", str(error))
