"""What a run leaves on disk, and what it refuses to destroy."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

from mlxcluster.training.checkpoints import find_checkpoint
from tests.support import LIGHT_BACKEND, needs_posix
from tests.support.runs import column, completions, lines, steps, validations, write_rows


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def saved(run):
    return sorted(path.name for path in Path(run).glob("step-*"))


def test_a_finished_run(cli):
    rewards = "--reward length --reward rouge_l"
    cli.train(f"--steps 5 --checkpoint-steps 2 --keep-checkpoints 2 --val-steps 3 {rewards}").ok()
    assert saved("run") == ["step-000004", "step-000005"]
    assert Path("run/latest").resolve().name == "step-000005"
    assert "step-000005" in Path("run/logs/rank-0.log").read_text()
    assert column(validations("run"), "step") == [0, 3, 5]
    assert column(steps("run"), "step") == [1, 2, 3, 4, 5]

    first, rollouts = steps("run")[0], lines("run/rollouts.jsonl")
    assert first.keys() >= {"loss", "grad_norm", "step_seconds", "world_size", "bytes_sent"}
    assert column(rollouts, "step") == sorted([1, 2, 3, 4, 5] * 12)
    assert first["reward"] == pytest.approx(sum(column(rollouts[:12], "reward")) / 12)
    assert first["completion_tokens"] == pytest.approx(sum(column(rollouts[:12], "tokens")) / 12)
    for line in rollouts:
        assert line["prompt"].startswith("Post ")
        assert line["reward"] == pytest.approx(
            -abs(line["tokens"] - 5) / 5 + line["rewards"]["rouge_l"]
        )


def test_the_saved_config_repeats_the_run(cli):
    cli.train("--seed 5 --temperature 0.7").ok()
    cli.run(["train", "--config", "run/config.yaml"]).ok()
    [again] = Path("checkpoints").glob("llama*/grpo-*")
    assert completions(again) == completions("run")
    assert column(steps(again), "grad_norm") == column(steps("run"), "grad_norm")


def test_a_resume_from_another_folder_continues_the_unbroken_run(cli, monkeypatch):
    cli.train("--steps 5 --out unbroken").ok()
    cli.train("--steps 2").ok()
    with Path("run/metrics.jsonl").open("a") as file:  # What a kill after the checkpoint leaves.
        file.write('{"step": 3, "loss": 9}\n{"step": 4, "lo')
    monkeypatch.chdir("unbroken")
    cli.resume("../run/latest --steps 5").ok()
    assert column(steps("../run"), "grad_norm") == column(steps("."), "grad_norm")
    assert completions("../run") == completions(".")


def test_a_resume_goes_back_past_a_damaged_checkpoint(cli):
    cli.train("--checkpoint-steps 1").ok()
    expected = column(steps("run"), "grad_norm")
    Path("run/step-000003/optimizer.safetensors").write_bytes(b"")
    Path("run/step-000002/manifest.json").unlink()
    cli.resume("run/step-000003").fails(2, "optimizer.safetensors is missing or has changed")
    assert "Going back to step-000001" in cli.resume("run").ok().err
    assert column(steps("run"), "grad_norm") == expected
    assert find_checkpoint(Path("run")).manifest.step == 3


def test_a_copied_run_whose_link_became_a_folder_resumes(cli):
    cli.train().ok()
    shutil.copytree("run", "copy")
    cli.resume("copy/latest").ok()
    assert find_checkpoint(Path("copy/latest")).path.name == "step-000003"
    cli.resume("copy/latest --steps 4").ok()
    assert column(steps("copy"), "step") == [1, 2, 3, 4]
    assert Path("copy/latest").resolve().name == "step-000004"


def test_nothing_of_another_run_is_overwritten(cli, tiny):
    cli.train("--checkpoint-steps 1").ok()
    cli.train("--out other").ok()
    before = contents("run")
    cli.train().fails(2, "run holds another run", "mlxcluster train -r run")
    cli.resume("other --out run").fails(2, "run holds another run")
    cli.resume("run/step-000002").fails(2, "has gone on to step-000003", "--out")
    cli.resume("run --steps 2").fails(2, "is at step 3")
    cli.resume("run --lora-rank 4").fails(2, "cannot change --lora-rank from 8 to 4")
    cli.resume("run --lora-targets mlp").fails(2, "change --lora-targets from the default to mlp")
    cli.resume(f"run --model {tiny('qwen2')}").fails(2, "is not the model")
    with filelock.FileLock("run/.lock"):
        cli.resume("run --steps 9").fails(2, "A run is writing to run")
    assert contents("run").items() >= before.items()
    assert saved("run")[-1] == "step-000003"


def test_a_users_own_file_in_out_is_not_overwritten(cli):
    Path("config.yaml").write_text("seed: 1")
    cli.train("--out .").fails(2, "config.yaml would be overwritten")
    cli.train("--out config.yaml").fails(2, "Cannot write to config.yaml")
    assert Path("config.yaml").read_text() == "seed: 1"


def test_a_resume_on_other_data_says_so(cli):
    cli.train().ok()
    write_rows("posts.jsonl", [{"prompt": "New", "completion": "N"}])
    assert "The examples differ" in cli.resume("run --steps 4").ok().err


def test_a_checkpoint_of_a_later_release_is_refused(cli):
    cli.train().ok()
    manifest = Path("run/latest/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    cli.resume("run").fails(2, "format 99", "Upgrade")


def test_a_kill_in_mid_write_leaves_the_previous_checkpoint_whole(cli):
    cli.train("--keep-checkpoints 1").ok()
    script = """
import os, pathlib
from mlxcluster.training.checkpoints import Manifest, write_checkpoint

def fill(folder):
    (folder / "optimizer.safetensors").write_bytes(b"half")
    os._exit(9)

write_checkpoint(pathlib.Path("run"), Manifest(4, 12, 4, {}, {}), fill, keep=1)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert saved("run") == ["step-000003"]
    assert list(Path("run").glob(".mlxcluster-*/optimizer.safetensors"))
    cli.resume("run --steps 4").ok()
    assert saved("run") == ["step-000004"]
    assert not list(Path("run").glob(".mlxcluster-*"))


@needs_posix
def test_a_full_disk_leaves_the_previous_checkpoint_whole(cli, monkeypatch):
    import resource

    monkeypatch.delenv("MODEL_INDEX_CACHE")  # Writing that would hit the limit first.
    cli.train("--keep-checkpoints 1").ok()
    room = Path("run/latest/optimizer.safetensors").stat().st_size - 1
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        process = cli.spawn(["train", "-r", "run", "--steps", "4", "--backend", LIGHT_BACKEND])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    cli.finish(process).fails(1, "Cannot write the checkpoint of step 4", "File too large")
    assert find_checkpoint(Path("run/latest")).manifest.step == 3
    assert saved("run") == ["step-000003"]


@pytest.mark.parametrize("name", ["latest", "step-000003", "mine"])
def test_a_checkpoint_that_was_copied_out_resumes_in_a_new_folder(cli, name):
    cli.train().ok()
    shutil.copytree("run/latest", f"home/{name}")
    for own in ("config.yaml", "validation.jsonl"):
        Path("home", own).write_text("mine")
    before = contents("home")
    cli.resume(f"home/{name} --steps 4").ok()
    assert contents("home") == before
    [new] = Path("checkpoints").glob("*/*")
    assert column(steps(new), "step") == [4]


def test_an_epoch_stays_one_pass_when_a_resume_changes_the_step_size(cli, tiny):
    flags = "--prompts-per-step 2 --max-tokens 2 --group-size 2 --val-examples 0 --steps 5"
    cli.run(["train", "--model", str(tiny("llama")), *flags.split(), "--out", "run"]).ok()
    cli.resume("run --epochs 1 --prompts-per-step 11").ok()
    assert len({line["prompt"] for line in lines("run/rollouts.jsonl")}) == 32
    assert len(steps("run")) == 5 + 2
