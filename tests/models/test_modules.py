"""Users' own modules as segments, against what the modules themselves compute."""

import numpy as np
import pytest
import torch

from mlxcluster.arrays import load_backend
from mlxcluster.errors import Misuse
from mlxcluster.models.modules import from_module, view_of
from mlxcluster.models.segments import Context, run
from tests.support import BACKENDS, twins

IMAGES = np.random.default_rng(0).normal(size=(5, 2, 6, 6)).astype("float32")


def forward(model, weights, backend, *, training, seed=0):
    xp = load_backend(backend, "cpu")
    tensors = {name: xp.asarray(weights.read(name)) for name in model.tensors}
    return xp, run(model.segments, Context(xp, None, training, seed), tensors, xp.asarray(IMAGES))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_twin_of_either_framework_computes_as_the_torch_module_does(backend, training):
    oracle, twin = twins.convolutional("torch"), twins.convolutional(backend)
    model, before = from_module(twin), view_of(twin).read("1.1.running_mean")
    assert model.tensors == from_module(oracle).tensors
    xp, output = forward(model, view_of(oracle), backend, training=training)

    expected = oracle.train(training)(torch.tensor(IMAGES)).detach()
    np.testing.assert_allclose(xp.to_host(output.x), expected, atol=1e-5)
    mean = xp.to_host(output.buffers["1.1.running_mean"])
    np.testing.assert_allclose(mean, oracle[1][1].running_mean, atol=1e-6)
    assert (view_of(twin).read("1.1.running_mean") == before).all(), "the module was changed"


@pytest.mark.parametrize("backend", BACKENDS)
def test_dropout_repeats_for_a_seed_and_is_off_in_validation(backend):
    module = twins.convolutional(backend, dropout=0.5)

    def logits(**how):
        xp, output = forward(from_module(module), view_of(module), backend, **how)
        return xp.to_host(output.x).tolist()

    assert logits(training=True) == logits(training=True) != logits(training=True, seed=1)
    assert logits(training=False) == logits(training=False, seed=1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tied_and_frozen_tensors_are_told_apart(backend):
    if backend == "torch":
        first, second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        second.bias.requires_grad_(False)
        module = torch.nn.Sequential(first, second)
    else:
        from mlxcluster.backends.mlx.setup import nn

        first, second = nn.Linear(3, 3), nn.Linear(3, 3)
        second.freeze(keys="bias")
        module = nn.Sequential(first, second)
    second.weight = first.weight
    model = from_module(module)
    assert [s.tensors for s in model.segments] == [("0.weight", "0.bias"), ("0.weight", "1.bias")]
    assert model.names("frozen") == ["1.bias"]
    view_of(module).write("0.weight", np.eye(3, dtype="float32"))
    assert second.weight.tolist() == np.eye(3).tolist()


def test_anything_else_is_refused():
    with pytest.raises(Misuse, match="not a function"):
        from_module(forward)
