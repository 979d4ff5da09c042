"""`mlxcluster.DiLoCo` around each framework's own optimizer, against a replay in plain torch."""

import copy

import numpy as np
import pytest
import torch

import mlxcluster
from mlxcluster.models.modules import view_of
from tests.algorithms.toy import MIXED
from tests.support.ranks import on_ranks

X = np.random.default_rng(0).normal(size=(2, 7, 4, 2, 5)).astype("float32")  # By rank and step.


def learner(backend):
    """A convolution, since its layout differs, and a function that takes a step of SGD."""
    if backend == "torch":
        model = torch.nn.Conv1d(2, 3, 2)
        return model, lambda x: torch_step(model, x)

    from mlxcluster.backends.mlx.setup import mx, nn

    model = nn.Conv1d(2, 3, 2)

    def step(x):
        x = mx.array(x).swapaxes(1, 2)
        _, grads = nn.value_and_grad(model, lambda: model(x).square().mean())()
        model.update({name: model[name] - 0.1 * grad for name, grad in grads.items()})

    return model, step


def torch_step(model, x):
    model.zero_grad()
    model(torch.tensor(x)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def test_one_call_a_step_makes_a_loop_diloco():
    def work(group):
        model, step = learner(group.backend)
        diloco, module = mlxcluster.DiLoCo(group, model, local_steps=3), view_of(model)
        start, met = {name: torch.tensor(module.read(name)) for name in module.tensors}, []
        for x in X[group.rank]:
            step(x)
            met.append(diloco.step(weight=1 + 2 * group.rank))
        diloco.sync()
        diloco.sync()  # There is nothing new to tell.
        return start, met, {name: module.read(name) for name in module.tensors}

    (start, met, first), (_, _, second) = on_ranks(2, work, backends=MIXED[:2])
    (shared := torch.nn.Conv1d(2, 3, 2)).load_state_dict(start)
    outer = torch.optim.SGD(shared.parameters(), 0.7, momentum=0.9, nesterov=True)
    for steps in (range(3), range(3, 6), [6]):
        a, b = workers = [copy.deepcopy(shared) for _ in range(2)]
        for worker, batches in zip(workers, X, strict=True):
            for step in steps:
                torch_step(worker, batches[step])
        for p, x, y in zip(shared.parameters(), a.parameters(), b.parameters(), strict=True):
            p.grad = (p - (x + 3 * y) / 4).detach()
        outer.step()
    assert met == [False, False, True] * 2 + [False]
    for name, expected in shared.state_dict().items():
        np.testing.assert_allclose(first[name], expected, atol=1e-5)
        assert (first[name] == second[name]).all()


def test_a_wrong_setting_is_named():
    with pytest.raises(mlxcluster.ClusterError, match="compress must be one of none, int8, topk"):
        mlxcluster.DiLoCo(mlxcluster.Group(), torch.nn.Linear(1, 1), compress="zip")
