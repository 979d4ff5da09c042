"""`mlxcluster train --algo pretrain`, its recipes and its launch scripts."""

import math
import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mlxcluster.cli.train_arguments import parse_train_arguments
from tests.support import BACKENDS, ROOT, fleets, needs, needs_posix
from tests.support.runs import column, lines, steps
from tests.support.segments import distance
from tests.support.tracked import history, keep_offline

TEXT = "".join(f"Line {i} of the corpus.\n" for i in range(60))
SMALL = "--data corpus.txt --seq-len 16 --batch-size 5 --steps 4 --dtype fp32 --device cpu"


@pytest.fixture
def train(cli):
    Path("corpus.txt").write_text(TEXT)
    return lambda flags: cli.command(f"train --algo pretrain {SMALL} --out run {flags}")


def held_out_losses(run):
    return [line["val_loss"] for line in lines(f"{run}/metrics.jsonl") if "val_loss" in line]


@needs("wandb")
@pytest.mark.parametrize("fleet", fleets("mlx,torch,mlx"))
def test_a_tracked_and_sharded_fleet_equals_one_process(train, fleet, monkeypatch, tmp_path):
    keep_offline(monkeypatch, tmp_path)
    flags = "--model gpt2-tiny --optimizer sgd --warmup-steps 0"
    assert (
        "Parallel  fsdp stage 3" in train(f"--algo fsdp {flags} --local {fleet} --wandb").ok().out
    )
    train(f"{flags} --backend torch --out alone").ok()
    assert column(steps("run"), "loss") == pytest.approx(column(steps("alone"), "loss"), abs=1e-4)
    assert held_out_losses("run") == pytest.approx(held_out_losses("alone"), abs=1e-4)
    assert distance(*(load_file(f"{r}/latest/model.safetensors") for r in ("run", "alone"))) < 1e-5

    tracked = [row for row in history("run")["rows"] if "train/loss" in row]
    assert column(tracked, "train/loss") == pytest.approx(column(steps("run"), "loss"))
    layers = [x for name, x in tracked[0].items() if name.startswith("grad_norm/")]
    assert len(layers) == 7  # Two embeddings, four blocks and the last norm.
    assert math.hypot(*layers) == pytest.approx(steps("alone")[0]["grad_norm"], rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_trained_model_learns_on_and_transformers_agrees_with_its_validation(tiny, train, family):
    train(f"--model {tiny(family)} --backend torch --lr 0.01 --warmup-steps 0").ok()
    tokenizer = AutoTokenizer.from_pretrained("run/latest")
    tokens = [*tokenizer.encode(TEXT, add_special_tokens=False), tokenizer.eos_token_id]
    windows = torch.tensor(tokens[-(len(tokens) // 10) :]).unfold(0, 17, 16).contiguous()
    expected = AutoModelForCausalLM.from_pretrained("run/latest")(windows, labels=windows).loss
    before, after = held_out_losses("run")
    assert after == pytest.approx(expected.item(), rel=1e-4)
    assert after < before


def test_generate_takes_what_a_built_in_model_saves(cli, train):
    train("--algo ep --model moe-tiny --steps 1 --val-examples 0 --backend torch").ok()
    assert steps("run")[0]["imbalance"] == pytest.approx(1, abs=0.3)
    assert cli.command("generate --model run/latest --prompt Line --max-tokens 3").ok().out


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_users_own_language_model_learns(train, backend):
    model = f"{ROOT}/scripts/examples/model.py:bigram"
    train(f"--algo diloco --model {model} --backend {backend} --lr 0.3 --steps 10").ok()
    before, after = held_out_losses("run")
    assert after < 0.7 * before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model lenet", "lenet classifies images. Pass --algo classify"),
        ("--seq-len 5000", "Pass more text, or a lower --seq-len"),
        ("--config arithmetic", "pretrain has no setting 'task'. Remove it, or set algo to"),
        ("--config typo.yaml", "there is no setting 'seq_length'. Did you mean seq_len"),
    ],
)
def test_bad_input_is_explained(train, flags, cause):
    Path("typo.yaml").write_text("seq_length: 64\n")
    train(flags).fails(2, cause)


@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("applications/*/recipes/*.yaml")), ids=lambda path: path.stem
)
def test_every_recipe_is_valid_and_flags_win_over_it(recipe):
    settings = parse_train_arguments(["--config", recipe.stem, "--steps", "7"]).settings
    assert (settings.algo, settings.steps, settings.epochs) == (recipe.parts[-3], 7, None)


@needs_posix
@pytest.mark.parametrize(
    "script", sorted(ROOT.glob("scripts/**/launch_*_train_*.sh")), ids=lambda path: path.stem
)
def test_a_launch_script_passes_its_arguments_on(script, tmp_path):
    (echo := tmp_path / "mlxcluster").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    echo.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), os.defpath])
    said = subprocess.check_output([script, "--data", "my corpus.txt"], env={"PATH": path})
    command, *arguments = said.decode().splitlines()
    settings, (_, parallel, _, model) = (
        parse_train_arguments(arguments).settings,
        script.stem.split("_"),
    )
    assert (command, settings.parallel, settings.data) == ("train", parallel, "my corpus.txt")
    assert settings.model.startswith(model)
