"""The update as a GPU makes it, on flat buffers, against plain torch."""

from dataclasses import replace

import numpy as np
import pytest

from mlxcluster.arrays import flat
from mlxcluster.training.replicas import realign
from tests.algorithms import toy
from tests.algorithms.toy import MODEL, Oracle, examples_of, on_fleet
from tests.support import needs_mlx
from tests.support.backends import AS_GPU


@pytest.fixture(autouse=True)
def some_tensors_are_large(monkeypatch):
    monkeypatch.setattr(flat, "LARGE_ELEMENTS", 80)
    flat._packing_of.cache_clear()
    yield
    flat._packing_of.cache_clear()


@pytest.mark.parametrize("backend", AS_GPU)
@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.5), ("adamw", 0.02)])
def test_a_lone_gpu_clips_and_updates_as_torch_does(backend, optimizer, lr):
    [(rank, weights)] = on_fleet(
        lambda rank: (rank.train(10), rank.whole()), [backend], optimizer=optimizer, lr=lr
    )
    oracle = Oracle(optimizer, lr)
    norms = [oracle.step(examples_of(step, 7))[1] for step in range(1, 10)]
    _, grads = oracle.gradient(examples_of(10, 7))
    norms.append(oracle.apply(grads))
    assert min(norms) < toy.CLIP < max(norms), "some steps must be clipped, and some not"
    oracle.check(weights)
    assert len(rank.state.params.buffers) == 2
    np.testing.assert_allclose(rank.metric("grad_norm"), norms, atol=1e-5)
    by_layer = {
        n.removesuffix(".weight"): x.norm().item()
        for n, x in zip(toy.TRAINABLE, grads, strict=True)
    }
    assert rank.updates[-1].layer_norms == pytest.approx(by_layer, abs=1e-5)


@pytest.mark.parametrize("backend", AS_GPU)
def test_an_update_that_is_not_finite_leaves_no_trace(backend):
    def head(context, tensors, x):
        root = context.xp.sqrt(tensors["gain"] * 0 + (10 not in context.batch))
        return toy.head(context, tensors, x + root * 0)

    model = replace(MODEL, segments=[*MODEL.segments[:3], replace(MODEL.segments[3], forward=head)])
    [(rank, weights)] = on_fleet(
        lambda rank: (rank.train(3), rank.whole()), [backend], model=model, optimizer="adamw"
    )
    assert [bool(update.skipped) for update in rank.updates] == [False, True, False]
    oracle = Oracle("adamw")
    for step in (1, 3):
        oracle.step(examples_of(step, 7))
    oracle.check(weights, atol=1e-4)


@pytest.mark.parametrize("way", [{"parallel": "diloco", "local_steps": 2}, {"staleness_bound": 1}])
def test_asynchronous_gpus_do_as_cpus_do(way):
    on_gpus, on_cpus = (
        on_fleet(lambda rank: rank.train(4).whole(), backends, **way)[0]
        for backends in (toy.WITH_GPUS, toy.MIXED)
    )
    for name, expected in on_cpus.items():
        np.testing.assert_allclose(on_gpus[name], expected, atol=1e-5)


@needs_mlx
def test_gpus_adopt_the_leaders_bits():
    def work(rank):
        state = rank.train(3).state
        drifts = realign(state, toy.TRAINABLE, rank.group, rank.xp)
        parts = [state.params, *state.moments.values()]
        return max(drifts), [{name: x.tolist() for name, x in part.items()} for part in parts]

    first, *others = on_fleet(work, toy.WITH_GPUS, optimizer="adamw")
    assert first[0] > 0
    assert others == [first] * 2
