"""The Trainer against loops written out by hand."""

import copy
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import mlxcluster
from mlxcluster.trainer.loop import Loop
from tests.support import ROOT, needs_mlx
from tests.support.ranks import on_ranks
from torch_compat import Module, Trainer, loaders

_random = np.random.RandomState(0)
X, Y = _random.normal(size=(23, 3)).astype("f4"), _random.normal(size=(23, 1)).astype("f4")
DATA = TensorDataset(torch.tensor(X), torch.tensor(Y))
EXAMPLES = ROOT / "scripts/examples/jobs"


class Net(Module):
    def __init__(self, width=4, norm=False, adam=False):
        super().__init__()
        self.save_hyperparameters()
        middle = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(3, width), nn.Tanh(), middle, nn.Linear(width, 1))
        self.unused = nn.Linear(1, 1)

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := self.loss(batch), prog_bar=True)
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))
        self.log("examples", len(batch[0]), reduce_fx="sum")

    def configure_optimizers(self):
        kind = torch.optim.AdamW if self.hparams.adam else torch.optim.SGD
        optimizer = kind(self.parameters(), 0.1, weight_decay=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(jobs):
    torch.manual_seed(0)


def by_hand(model, batches, epochs, accumulate=1, clip=None):
    [optimizer], [schedule] = model.configure_optimizers()
    for _ in range(epochs):
        for i, batch in enumerate(batches):
            ((loss := model.loss(batch)) / accumulate).backward()
            if (i + 1) % accumulate == 0 or i + 1 == len(batches):
                nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
                optimizer.step()
                optimizer.zero_grad()
        schedule.step()
    return loss.item()


def fit_on_ranks(size, models, train, val, backend="torch", **arguments):
    def fit(group):
        trainer = Trainer(enable_progress_bar=False, **arguments)
        Loop(trainer, trainer._learner(models[group.rank]), group, group.rank).fit(
            (train, val), None
        )
        return trainer

    return on_ranks(size, fit, backends=[backend] * size)


@pytest.mark.parametrize(
    ("size", "batch_size", "norm", "as_list"),
    [(1, 5, True, False), (3, 7, False, False), (2, 9, True, False), (3, 11, False, True)],
)
def test_any_number_of_ranks_takes_the_steps_of_a_plain_loop(size, batch_size, norm, as_list):
    models, loader = [Net(norm=norm) for _ in range(size)], DataLoader(DATA, batch_size)
    oracle = copy.deepcopy(models[0])
    last_loss = by_hand(oracle, list(loader), epochs=2, accumulate=2, clip=0.5)
    data = list(loader) if as_list else loader
    arguments = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    trainers = fit_on_ranks(size, models, data, data, log_every_n_steps=1, **arguments)
    expected = {"train_loss": last_loss, "val_loss": oracle.eval().loss(DATA[:]).item()}
    for model, trainer in zip(models, trainers, strict=True):
        torch.testing.assert_close(model.state_dict(), oracle.state_dict())
        found = trainer.callback_metrics
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert (found["examples"], model.training) == (23, True)


def test_a_shuffled_epoch_gives_each_example_to_one_rank():
    loader = DataLoader(range(23), 7, shuffle=True)

    def seen(group, epoch=0):
        shares = loaders.shares(loader, group, 5, epoch)
        return [share.batch.tolist()[: share.size] for share in shares]

    [alone], [later] = on_ranks(1, seen), on_ranks(1, lambda group: seen(group, 1))
    assert sorted(np.concatenate(alone)) == list(range(23))
    assert alone != later
    parts = zip(*on_ranks(3, seen), strict=True)
    assert [[i for part in batch for i in part] for batch in parts] == alone


def test_a_checkpoint_loads_anywhere_and_a_resume_equals_the_unbroken_run():
    loader, whole = DataLoader(DATA, 5, shuffle=True), Net(6, adam=True)
    first, state = copy.deepcopy(whole), torch.get_rng_state()
    Trainer(max_epochs=3, enable_checkpointing=False).fit(whole, loader)
    assert not Path("checkpoints").exists()
    torch.set_rng_state(state)
    (broken := Trainer(max_steps=7)).fit(first, loader)
    path = broken.checkpoint_path
    torch.testing.assert_close(load_file(path / "model.safetensors"), dict(first.state_dict()))
    torch.testing.assert_close(Net.load_from_checkpoint(path).state_dict(), first.state_dict())

    (resumed := Trainer(max_epochs=3)).fit(
        model := Net(6, adam=True), loader, ckpt_path=path.parent
    )
    torch.testing.assert_close(model.state_dict(), whole.state_dict())
    assert (resumed.global_step, resumed.current_epoch) == (15, 3)
    assert [x.name for x in resumed.checkpoint_path.parent.glob("step-*")] == ["step-000015"]
    with pytest.raises(ValueError, match=r"net.0.bias is of shape \(4,\) in the model, and .*6"):
        Trainer(max_epochs=3).fit(Net(), loader, ckpt_path=path)


def test_what_a_hook_writes_among_the_checkpoints_is_kept():
    class Sampling(Net):
        def on_train_epoch_start(self):
            if saved := self.trainer.checkpoint_path:
                (saved.parent / f"{saved.name}.png").write_text("a sample")
                if self.current_epoch == 1:
                    (saved / "notes.txt").write_text("mine")

    (trainer := Trainer(max_epochs=3)).fit(Sampling(), DataLoader(DATA, 23))
    run = trainer.checkpoint_path.parent
    kept = ["step-000001", "step-000001.png", "step-000002.png", "step-000003"]
    assert sorted(path.name for path in run.glob("step-*")) == kept
    assert (run / "step-000001/notes.txt").read_text() == "mine"


def test_a_checkpoint_of_format_1_resumes():
    fixture = ROOT / "tests/fixtures/trainer-1"
    model, trainer = Net.load_from_checkpoint(fixture), Trainer(max_epochs=2)
    saved = json.loads(next(fixture.glob("*/trainer.json")).read_text())["metrics"]
    [found] = trainer.validate(model, DataLoader(DATA, 23))
    assert found["val_loss"] == pytest.approx(saved["val_loss"], rel=1e-4)
    trainer.fit(model, DataLoader(DATA, 23), ckpt_path=fixture)
    assert trainer.global_step == 2


@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", "bfloat16"), (16, "float16")])
def test_mixed_precision_computes_narrow_and_keeps_wide_weights(precision, dtype):
    model, seen, batches = Net(), set(), list(DataLoader(DATA, 8))
    by_hand(oracle := copy.deepcopy(model), batches, epochs=1)
    model.net.register_forward_hook(lambda _, __, y: seen.add(y.dtype))
    Trainer(1, "cpu", precision=precision).fit(model, batches)
    assert seen == {getattr(torch, dtype)}
    torch.testing.assert_close(model.state_dict(), oracle.state_dict(), atol=5e-3, rtol=0)


def test_hooks_can_watch_metrics_and_stop_early():
    class Watchful(Net):
        def configure_optimizers(self):
            self.optimizer = torch.optim.SGD(self.parameters(), 1.0)
            schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=0)
            return {"optimizer": self.optimizer, "lr_scheduler": schedule, "monitor": "examples"}

        def training_step(self, batch, batch_idx):
            self.log("index", batch_idx, on_epoch=True)

        def on_train_epoch_end(self):
            self.trainer.should_stop = self.current_epoch == 2

    model, trainer, loader = Watchful(), Trainer(), DataLoader(DATA, 20)
    trainer.fit(model, loader, loader)
    assert model.optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
    found = [trainer.callback_metrics[f"index{suffix}"] for suffix in ("_step", "_epoch")]
    assert (trainer.current_epoch, found) == (3, [1, pytest.approx(3 / 23)])


def test_mistakes_are_explained():
    loader = DataLoader(DATA, 5)
    unreduced = type("Unreduced", (Net,), {"training_step": lambda self, b, _: self.net(b[0])})
    cases = {
        "Did you mean max_steps": lambda: Trainer(max_step=1),
        "one of 32-true, bf16-mixed": lambda: Trainer(precision=8),
        "raise devices": lambda: Trainer(num_nodes=2, target="local"),
        "Linear is neither": lambda: Trainer(1).fit(nn.Linear(1, 1), loader),
        "needs a configure_optimizers": lambda: Trainer(1).fit(Module(), loader),
        "needs a validation_step": lambda: Trainer(1).fit(Module(), loader, loader),
        "Put it in a DataLoader": lambda: Trainer(1).fit(Net(), DATA),
        "no batch in epoch 2": lambda: Trainer(2).fit(Net(), iter(loader)),
        r"mean loss .* shape \(5, 1\)": lambda: Trainer(1).fit(unreduced(), loader),
        "python FILE.py": lambda: Trainer(1, devices=2).fit(Net(), loader),
        "no trainer.json": lambda: Trainer(1).fit(Net(), loader, ckpt_path="nowhere"),
    }
    for phrase, mistake in cases.items():
        with pytest.raises(mlxcluster.ClusterError, match=phrase):
            mistake()


def test_ranks_get_the_callers_data_or_say_that_theirs_differs():
    def unseeded():
        return random_split(TensorDataset(torch.randn(9, 2)), [6, 3])[0]

    callers, ranks = unseeded(), unseeded()
    loaders.unpin(ranks, loaders.pin(callers))
    torch.testing.assert_close(list(ranks), list(callers))
    with pytest.raises(mlxcluster.Mismatch, match="Seed whatever makes it"):
        loaders.unpin(list(unseeded()), loaders.pin(list(unseeded())))


@needs_mlx
@pytest.mark.parametrize("size", [1, 3])
def test_an_mlx_model_takes_the_steps_that_torch_takes_by_hand(size):
    import mlx.core as mx
    from mlx import nn as mlx_nn
    from mlx import optimizers

    class Line(mlxcluster.Module):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters()
            self.line = mlx_nn.Linear(3, 1)
            mx.eval(self.parameters())

        def training_step(self, batch, batch_idx):
            return mlx_nn.losses.mse_loss(self.line(batch["x"]), batch["y"])

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.training_step(batch, batch_idx))

        def configure_optimizers(self):
            return optimizers.SGD(0.1, momentum=0.9)

    def batches():
        return ({"x": X[i : i + 7], "y": Y[i : i + 7]} for i in range(0, 23, 7))

    models, oracle = [Line() for _ in range(size)], nn.Linear(3, 1)
    oracle.load_state_dict({k: torch.tensor(np.array(x)) for k, x in models[0].line.items()})
    optimizer = torch.optim.SGD(oracle.parameters(), 0.1, momentum=0.9)
    for i, (x, y) in enumerate([*DataLoader(DATA, 7)] * 2):
        (nn.functional.mse_loss(oracle(x), y) / 2).backward()
        if i % 2:
            optimizer.step()
            optimizer.zero_grad()
    if size == 1:  # In two halves, so the momentum goes through a checkpoint.
        (first := Trainer(1, accumulate_grad_batches=2)).fit(models[0], batches)
        (trainer := Trainer(2, accumulate_grad_batches=2)).fit(
            models[0], batches, batches, ckpt_path=first.checkpoint_path
        )
        found = Line.load_from_checkpoint(trainer.checkpoint_path)
    else:
        arguments = {"max_epochs": 2, "accumulate_grad_batches": 2}
        *_, trainer = fit_on_ranks(size, models, batches, batches, "mlx", **arguments)
        found = models[-1]
    np.testing.assert_allclose(np.array(found.line.weight), oracle.weight.detach(), rtol=1e-4)
    val_loss = nn.functional.mse_loss(oracle(DATA[:][0]), DATA[:][1]).item()
    assert trainer.callback_metrics["val_loss"] == pytest.approx(val_loss, rel=1e-4)
    narrow = Trainer(precision="bf16").validate(found, batches)[0]["val_loss"]
    assert val_loss != narrow == pytest.approx(val_loss, rel=0.03)


@needs_mlx
def test_a_script_with_two_fits_and_no_seed_runs_on_two_processes(jobs):
    """Its second fit depends on the first, and on values that only the caller has."""
    script = (EXAMPLES / "trainer_mlx.py").read_text().replace("mx.random.seed(0)", "")
    script = script.replace("trainer = ", "start = model.parameters()\ntrainer = ")
    Path("fits.py").write_text(f"""{script}
trainer.callback_metrics["val_accuracy"]
again, alone = Classifier(), Classifier()
again.update(start), alone.update(start)
trainer.fit(again, batches[:8])
mlxcluster.Trainer(4).fit(alone, batches[:8])
for each in (again, alone):
    print("norm", mx.linalg.norm(each.layers.layers[0].weight).item())
""")
    out = jobs.start([sys.executable, "fits.py", "--devices", "2"]).finish().ok().out
    norms = [float(x) for x in re.findall(r"(?m)^[^\[].*?orm (\S+)$", out)]
    assert norms == pytest.approx([norms[0]] * 3, abs=2e-4)
    assert out.count("[0] epoch 4") == 2
    assert len(list(Path("checkpoints/Classifier").glob("*/step-000032"))) == 3
