import numpy as np
import pytest
import torch
from transformers import get_scheduler

from mlxcluster.arrays import NUMPY, load_backend
from mlxcluster.optim import SGD, AdamW, OptimizerSettings, clip_scale, global_norm, learning_rate
from tests.support import BACKENDS

CASES = {
    "sgd": (SGD, torch.optim.SGD, {}),
    "momentum": (SGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    "adamw": (AdamW, torch.optim.AdamW, {"weight_decay": 0.1, "eps": 1e-3}),
}


@pytest.mark.parametrize("backend", ["numpy", *BACKENDS])
@pytest.mark.parametrize("case", CASES)
def test_clipped_updates_equal_torchs(backend, case):
    xp = NUMPY if backend == "numpy" else load_backend(backend, "cpu")
    ours, theirs, options = CASES[case]
    rng = np.random.default_rng(0)
    start = {"w": rng.normal(size=(3, 4)).astype("float32"), "b": np.float32([0.5, -1])}
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in start.items()}
    oracle, optimizer = theirs(weights.values(), lr=0.05, **options), ours(xp, **options)
    first = state = optimizer.init({name: xp.asarray(x.copy()) for name, x in start.items()})

    for size in (0.01, 3.0, 0.1, 10.0, 0.2):  # Some within the limit, and some clipped.
        for weight in weights.values():
            weight.grad = torch.tensor(rng.normal(size=weight.shape) * size).float()
        grads = {name: xp.asarray(w.grad.numpy().copy()) for name, w in weights.items()}
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        oracle.step()
        scale = clip_scale(global_norm(xp, grads), 1.0)
        state = optimizer.apply(state, {name: g * scale for name, g in grads.items()}, 0.05)

    for name, weight in weights.items():
        np.testing.assert_allclose(xp.to_host(state.params[name]), weight.detach(), atol=1e-6)
        assert (xp.to_host(first.params[name]) == start[name]).all(), "changed in place"


@pytest.mark.parametrize("warmup", [{"warmup_steps": 4}, {"warmup_ratio": 0.16}])
@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_decay_equals_transformers(schedule, warmup):
    oracle = get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)], lr=1), 4, 20)
    settings = OptimizerSettings(lr=2.0, lr_schedule=schedule, **warmup)
    expected = [2 * oracle.lr_lambdas[0](step - 1) for step in range(5, 21)]
    assert [learning_rate(settings, step, 20) for step in range(5, 21)] == pytest.approx(expected)


def test_warm_up_starts_above_zero_and_ends_on_the_peak():
    settings = OptimizerSettings(lr=1.0, warmup_steps=4)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == [0.25, 0.5, 0.75, 1, 1, 1]
