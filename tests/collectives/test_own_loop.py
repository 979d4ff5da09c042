"""What a user's own training loop needs."""

import numpy as np
import pytest

import mlxcluster
from mlxcluster.collectives import Group
from tests.support import needs_mlx
from tests.support.ranks import on_ranks

X, Y = np.random.RandomState(0).normal(size=(23, 3)), np.arange(23.0)


def gradient(w, rows):
    return 2 * X[rows].T @ (X[rows] @ w - Y[rows]) / len(rows)


def descend(group, batches):
    w = np.zeros(3)
    for rows in batches:
        w = w - 0.1 * group.average_gradients(
            gradient(w, rows), weight=getattr(rows, "weight", len(rows))
        )
    return w


@pytest.mark.parametrize("size", [2, 3, 7])
def test_any_fleet_takes_the_steps_of_one_process(size):
    """The last batch has 3 examples, so with 7 ranks four have none."""

    def work(group):
        sampler = mlxcluster.Sampler(group, 23, batch_size=5, seed=1)
        return descend(group, [rows for _ in range(2) for rows in sampler])

    np.testing.assert_allclose(on_ranks(size, work), [work(Group())] * size, rtol=1e-12)


def test_an_epoch_has_every_example_once_and_its_own_order():
    sampler = mlxcluster.Sampler(Group(), 23, batch_size=5)
    first, second = ([i for rows in sampler for i in rows] for _ in range(2))
    assert len(sampler) == 5
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    sampler.set_epoch(1)
    assert [i for rows in sampler for i in rows] == second


def test_a_rank_that_runs_out_early_keeps_up_and_adds_nothing():
    shares = [[[0, 1], [2, 3], [4]], [[5, 6, 7]], [[8], [9]]]
    found = on_ranks(3, lambda group: descend(group, group.together(shares[group.rank])))
    expected = descend(Group(), [[0, 1, 5, 6, 7, 8], [2, 3, 9], [4]])
    np.testing.assert_allclose(found, [expected] * 3, rtol=1e-12)


def test_a_rank_that_states_no_weight_counts_as_the_others_do():
    def work(group):
        return group.average_gradients(
            [1.0, 3.0, 8.0][group.rank], weight=[None, 10, 30][group.rank]
        )

    assert on_ranks(3, work) == pytest.approx([(20 * 1 + 10 * 3 + 30 * 8) / 60] * 3)


def test_a_rank_with_no_batch_at_all_is_named_on_every_rank():
    errors = on_ranks(2, lambda group: list(group.together([[1], []][group.rank])), raises=True)
    assert all("rank 1 (" in str(e) and "no batch at all" in str(e) for e in errors)


@needs_mlx
def test_a_collective_inside_compile_shows_the_fix():
    import mlx.core as mx

    with pytest.raises(mlxcluster.ClusterError, match="Compile the gradient and the update apart"):
        mx.compile(lambda x: Group().average_gradients({"w": x * 2}))(mx.ones(3))


@needs_mlx
@pytest.mark.parametrize(
    "name", ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d"]
)
def test_a_convolution_means_the_same_in_both_frameworks(name):
    """The kernel is a cube, so a wrong layout would have the right shape."""
    import mlx.core as mx
    import mlx.nn
    import torch

    theirs, dimensions = getattr(torch.nn, name)(3, 3, 3), int(name[-2])
    x = np.random.RandomState(0).normal(size=(2, *[4] * dimensions, 3)).astype("float32")
    output = theirs(torch.tensor(x).movedim(-1, 1)).movedim(1, -1)
    output.square().sum().backward()

    def work(group):
        if group.rank == 0:
            group.broadcast(dict(theirs.named_parameters()), model=theirs)
            grads = {name: p.grad for name, p in theirs.named_parameters()}
            return group.average_gradients(grads, model=theirs)["weight"], grads["weight"]
        ours = getattr(mlx.nn, name)(3, 3, 3)
        ours.update(group.broadcast(ours.parameters(), model=ours))
        np.testing.assert_allclose(ours(mx.array(x)), output.detach(), atol=1e-5)
        _, grads = mlx.nn.value_and_grad(ours, lambda: ours(mx.array(x)).square().sum())()
        mean = group.average_gradients(grads, model=ours)
        return np.array(mean["weight"]), np.array(grads["weight"])

    for mean, own in on_ranks(2, work):
        np.testing.assert_allclose(mean, own, rtol=1e-4, atol=1e-4)
