"""`mlxcluster.fit` with a user's own modules on mixed ranks, through the whole training loop."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch.nn import functional

import mlxcluster
from mlxcluster.cluster import program
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.models.modules import view_of
from mlxcluster.training.sampler import draws
from tests.algorithms.toy import MIXED
from tests.support.matrices import by_default_only
from tests.support.ranks import on_ranks

_rng = np.random.default_rng(0)
X = _rng.normal(size=(40, 6))
Y = (X @ _rng.normal(size=(6, 3))).argmax(1)
SETTINGS = {"batch_size": 7, "lr": 0.02, "adam_eps": 1e-6, "max_grad_norm": 0}
WAYS = [{"parallel": name} for name in ("dp", "syncps", "mp", "pipeline", "ep")]
WAYS += [{"parallel": "fsdp", "fsdp_stage": stage} for stage in (1, 3)]
_here = threading.local()


@pytest.fixture(autouse=True)
def _a_program_for_each_thread(monkeypatch):
    def joined_as():
        return RankEnv(rank=_here.group.rank, size=_here.group.size), PlacementSettings(), None

    monkeypatch.setattr(program, "init", lambda backend: _here.group)
    monkeypatch.setattr(program, "joined_as", joined_as)
    monkeypatch.setattr(program, "go_on_with", lambda group: None)


def network(backend):
    """With other random weights each time, of which some are frozen."""
    if backend == "torch":
        nn, xp, frozen = torch.nn, torch, torch.nn.Linear(8, 8).requires_grad_(False)
    else:
        from mlxcluster.backends.mlx.setup import mx as xp
        from mlxcluster.backends.mlx.setup import nn

        frozen = nn.Linear(8, 8).freeze()

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, experts = nn.Linear(8, 4), [nn.Linear(8, 8) for _ in range(4)]
            self.experts = nn.ModuleList(experts) if backend == "torch" else experts

        def route(self, x):
            odds = xp.softmax(self.gate(x), -1)
            if backend == "torch":
                return x, x, *odds.topk(2)[::-1]
            choices = xp.stop_gradient(xp.argsort(-odds)[:, :2])
            return x, x, choices, xp.take_along_axis(odds, choices, -1)

        def forward(self, x):  # For the oracle.
            odds = self.gate(x).softmax(-1)
            gates = odds * (odds >= odds.topk(2).values[:, 1:])
            return x + sum(gates[:, [e]] * expert(x) for e, expert in enumerate(self.experts))

    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), frozen, Experts(), nn.Linear(8, 3))


def loss(logits, labels):
    if isinstance(logits, torch.Tensor):
        losses = functional.cross_entropy(logits, labels)
    else:
        from mlxcluster.backends.mlx.setup import nn

        losses = nn.losses.cross_entropy(logits, labels)
    return {"loss": losses, "accuracy": logits.argmax(1) == labels}


def fit(backends, start, data=(X, Y), **settings):
    """Rank 0 is torch's, and starts from `start`."""

    def work(group):
        model = network(group.backend) if group.rank else copy.deepcopy(start)
        _here.group = group
        lines = mlxcluster.fit(model, loss, data, **SETTINGS | settings)
        module = view_of(model)
        return lines, {name: module.read(name) for name in module.tensors}

    return on_ranks(len(backends), work, backends=backends)


def train_alone(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-6, weight_decay=0)
    for step in range(steps):
        rows = [draw.example for draw in draws(0, len(X), 7 * step, 7)]
        optimizer.zero_grad()
        (
            mean := loss(model(torch.tensor(X[rows]).float()), torch.tensor(Y[rows]))["loss"]
        ).backward()
        optimizer.step()
        yield mean.item()


@pytest.fixture
def start():
    network(MIXED[0])  # Or the threads would race to import MLX.
    torch.manual_seed(0)
    return network("torch")


@pytest.mark.parametrize(
    "way", by_default_only(WAYS[::3], WAYS), ids=lambda way: "-".join(map(str, way.values()))
)
def test_a_run_that_is_resumed_on_other_ranks_equals_plain_torch(start, tmp_path, way):
    settings = {"out": tmp_path / "run", "resume": True, "validation": (X[:9], Y[:9]), **way}
    fit(["torch", *MIXED[:2]], start, steps=4, **settings)
    results = fit(MIXED[1:], start, list(zip(X, Y, strict=True)), steps=6, **settings)
    losses = list(train_alone(start, 6))
    held_out = loss(start(torch.tensor(X[:9]).float()), torch.tensor(Y[:9]))
    for lines, weights in results:
        assert [line["loss"] for line in lines if "loss" in line] == pytest.approx(losses, abs=1e-5)
        assert [line["world_size"] for line in lines if "loss" in line] == [3] * 4 + [2] * 2
        assert lines[-1]["val_loss"] == pytest.approx(held_out["loss"].item(), abs=1e-5)
        assert lines[-1]["val_accuracy"] == pytest.approx(held_out["accuracy"].float().mean())
        for name, expected in start.state_dict().items():
            np.testing.assert_allclose(weights[name], expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("way", "validated"),
    [
        ({"staleness_bound": 2, "dtype": "bf16"}, [0, 10, 12, 20, 22]),
        ({"parallel": "edp"}, [0, 10, 12, 20, 22]),
        ({"parallel": "diloco", "local_steps": 3, "outer_momentum": 0.5}, [0, 12, 21, 22]),
    ],
)
def test_an_asynchronous_run_has_a_line_for_each_step_and_learns(start, tmp_path, way, validated):
    settings = {"out": tmp_path, "resume": True, "validation": (X, Y), "val_steps": 10, **way}
    settings["balance"] = False  # Or the machine's load would choose each rank's examples.
    fit(MIXED[1:], start, steps=12, **settings)
    (lines, first), (_, second) = fit(MIXED[1:], start, steps=22, **settings)
    assert [line["step"] for line in lines if "loss" in line] == list(range(1, 23))
    assert [line["step"] for line in lines if "val_loss" in line] == validated
    assert lines[-1]["val_loss"] < lines[0]["val_loss"] / 2
    assert all((first[name] == second[name]).all() for name in first)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (X, Y[1:])}, "inputs and as many targets, not arrays of 40 and 39"),
        ({"data": iter([])}, "or a sequence of"),
        ({"validation": []}, "validation has no example"),
        ({"paralel": "dp"}, "Did you mean parallel"),
        ({"local": "2"}, "placed by `mlxcluster run`"),
        ({"resume": True, "out": None}, "needs out="),
        ({"parallel": "mp", "staleness_bound": 1}, "not mp"),
    ],
)
def test_bad_arguments_are_named(start, tmp_path, change, message):
    with pytest.raises(mlxcluster.ClusterError, match=message):
        fit(["torch"], start, **{"out": tmp_path / "run"} | change)
    assert not (tmp_path / "run").exists()


def test_a_resume_that_forgets_to_encrypt_is_refused(start, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            program, "joined_as", lambda: (RankEnv(), PlacementSettings(encrypt=True), None)
        )
        fit(["torch"], start, steps=1, out=tmp_path)
    with pytest.raises(mlxcluster.ClusterError, match="trained with --encrypt"):
        fit(["torch"] * 2, start, steps=2, out=tmp_path, resume=True)


def test_a_finished_run_is_not_overwritten(start, tmp_path):
    fit(["torch"], start, steps=1, out=tmp_path)
    with pytest.raises(mlxcluster.ClusterError, match="a new out=, or resume=True"):
        fit(["torch"], start, steps=2, out=tmp_path)
