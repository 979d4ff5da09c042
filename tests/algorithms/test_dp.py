"""Data parallelism on least squares, whose gradient is known."""

import numpy as np
import pytest

from mlxcluster.algorithms.dp import DataParallel
from mlxcluster.algorithms.objective import Sums
from mlxcluster.arrays import NUMPY
from mlxcluster.optim import SGD
from tests.support.ranks import on_ranks

RNG = np.random.default_rng(0)
X, Y, W = (RNG.normal(size=shape).astype("float32") for shape in [(8, 3), (8,), (3,)])
GRADIENT = 2 * X.T @ (X @ W - Y) / 8


class LeastSquares:
    def gradient_sums(self, params, batch):
        x, y = batch
        errors = x @ params["w"] - y
        return Sums({"w": 2 * x.T @ errors}, {"loss": float(errors @ errors)}, len(y))


def step(batches, max_grad_norm=0.0):
    def work(group):
        algorithm = DataParallel(LeastSquares(), SGD(NUMPY), group, NUMPY, max_grad_norm)
        return algorithm.step(SGD(NUMPY).init({"w": W}), batches[group.rank], lr=1.0)

    return on_ranks(len(batches), work)


def test_a_batch_split_7_1_0_gives_the_one_process_update():
    for state, update in step([(X[:7], Y[:7]), (X[7:], Y[7:]), (X[:0], Y[:0])]):
        np.testing.assert_allclose(state.params["w"], W - GRADIENT, atol=1e-6)
        assert update.metrics["loss"] == pytest.approx(np.mean((X @ W - Y) ** 2))
        assert update.metrics["grad_norm"] == pytest.approx(np.linalg.norm(GRADIENT))


def test_clipping_is_by_the_norm_of_the_whole_batch():
    for state, _ in step([(X[:2], Y[:2]), (X[2:], Y[2:])], max_grad_norm=0.1):
        expected = W - 0.1 * GRADIENT / np.linalg.norm(GRADIENT)
        np.testing.assert_allclose(state.params["w"], expected, atol=1e-6)


def test_one_ranks_nan_makes_every_rank_skip_and_name_it():
    for state, update in step([(X, Y), (X, Y * np.nan), (X, Y)]):
        assert (state.params["w"] == W).all()
        assert state.updates == 0
        assert [f"rank {rank}" in update.skipped for rank in range(3)] == [False, True, False]


def test_a_step_with_nothing_to_train_on_is_skipped_without_nan():
    for state, update in step([(X[:0], Y[:0])] * 2):
        assert (state.params["w"] == W).all()
        assert update.metrics == {"loss": 0, "grad_norm": 0}
        assert "no token" in update.skipped
