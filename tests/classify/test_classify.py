"""`mlxcluster train --algo classify`, and a user's own model, from the command line."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from applications.classify import APPLICATION
from mlxcluster.cli.inputs import pack
from mlxcluster.user_code import import_file
from tests.support import BACKENDS, ROOT, needs_mlx
from tests.support.images import stripes, write_idx
from tests.support.runs import column, lines, read, steps

EXAMPLE = (ROOT / "scripts/examples/model.py").as_posix()
HELD_OUT = stripes(20, seed=1)


@pytest.fixture
def train(cli):
    write_idx(Path("data"), "train", *stripes(64))
    write_idx(Path("data"), "t10k", *HELD_OUT)
    small = "--data data --batch-size 16 --steps 4 --dtype fp32 --device cpu --backend torch"
    return lambda flags: cli.command(f"train --algo classify {small} --out run {flags}")


def last(run, metric):
    return [line[metric] for line in lines(f"{run}/metrics.jsonl") if metric in line][-1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_lenet_learns_and_a_resume_on_torch_repeats_the_run(cli, train, backend):
    out = train(f"--algo dp --model LeNet --backend {backend} --steps 30").ok().out
    assert "64 training and 20 held-out images of 3 classes, 12 x 12, grey" in out
    assert "generate" not in out
    assert last("run", "val_accuracy") >= 0.9
    train(f"--backend {backend} --steps 3 --out parted").ok()
    cli.resume("parted --steps 6 --backend torch").ok()
    assert column(steps("parted"), "loss") == pytest.approx(column(steps("run"), "loss")[:6], 1e-4)


def test_a_checkpoint_and_its_card_are_enough_to_use_a_model(train):
    train(f"--algo fsdp --model {EXAMPLE}:convnet").ok()
    card, weights = read("run/latest/config.json"), load_file("run/latest/model.safetensors")
    model = import_file(Path(EXAMPLE), "model").convnet("torch", 1, 12, 12, len(card["classes"]))
    model.load_state_dict({name: torch.tensor(x) for name, x in weights.items()})
    pixels = (torch.tensor(HELD_OUT[0])[:, None] / 255 - card["mean"][0]) / card["std"][0]
    logits, labels = model.eval()(pixels), torch.tensor(HELD_OUT[1]).long()
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert last("run", "val_loss") == pytest.approx(loss, rel=1e-4)
    assert last("run", "val_accuracy") == (logits.argmax(1) == labels).sum().item() / 20


@needs_mlx
def test_an_mlx_twin_takes_over_from_torch(cli, train):
    train(f"--model {EXAMPLE}:convnet --optimizer sgd --checkpoint-steps 2").ok()
    cli.resume("run/step-000002 --backend mlx --out twin").ok()
    assert last("twin", "val_loss") == pytest.approx(last("run", "val_loss"), rel=1e-4)


def test_a_checkpoint_starts_a_new_run_and_gets_a_new_head_for_new_classes(train):
    train("--out first").ok()
    shutil.copy(ROOT / "tests/fixtures/classifier-1/config.json", "first/latest")
    write_idx(Path("data"), "train", stripes(64)[0], np.arange(64, dtype="uint8") % 4)
    assert "start afresh: fc3." in train("--model first --lr 0").ok().err
    before, after = (load_file(f"{run}/latest/model.safetensors") for run in ("first", "run"))
    np.testing.assert_array_equal(after["conv2.weight"], before["conv2.weight"])
    assert after["fc3.weight"].shape == (4, 84)
    assert read("run/latest/config.json")["std"] == [0.3]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("def make(:", "does not load: SyntaxError"),
        ("def maker(): pass", "has no function or class make. Did you mean"),
        ("def make(depth): pass", "asks for depth, and can be given only backend, classes"),
        ("def make(): 1 / 0", "ZeroDivisionError: division by zero (own.py, line 2)"),
        ("def make(): return 3", "not a int"),
        ("make = nn.Flatten", "no weights to train"),
        ("make = lambda: nn.Conv2d(1, 2, 3)", "logits of shape (16, 3), not shape (16, 2, 10, 10)"),
    ],
)
def test_a_faulty_model_file_is_explained(train, body, cause):
    Path("own.py").write_text(f"from torch import nn\n{body}\n")
    train("--model own.py:make").fails(2, "own.py", cause)


def test_a_misspelt_model_gets_the_nearest_name(train):
    train("--model resnet-18").fails(2, "is no classifier", "Did you mean resnet18")


def test_a_node_that_joins_is_sent_the_images_and_the_models_file(train):
    Path("data/notes.csv").write_text("private")
    Path("own.py").write_text("import layers")
    Path("layers.py").write_text("")
    bundle = pack({"data": "data", "model": "own.py:make"}, data_files=APPLICATION.data_files)
    names = {Path(place).name for place in bundle.files}
    assert names == {"own.py", "layers.py", *(file.name for file in Path("data").glob("*.gz"))}
