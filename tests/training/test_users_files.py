"""A run among files that it did not make."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from applications.classify.card import read_card
from mlxcluster.cluster.telemetry import registry
from mlxcluster.training.checkpoints import find_checkpoint
from tests.support import ROOT
from tests.support.disks import read, write
from tests.support.runs import light_run

FORMAT_1 = ROOT / "tests/fixtures/format-1"


@pytest.fixture
def train(cli, monkeypatch):
    monkeypatch.setenv("MLXCLUSTER_HOME", str(Path("home").resolve()))
    often = "--steps 3 --checkpoint-steps 1 --keep-checkpoints 1"
    return lambda flags="": cli.run(shlex.split(f"train {light_run()} {often} {flags}"))


def texts(names):
    return {name: Path(name).read_text() for name in names}


def saved(run):
    return sorted(path.name for path in Path(run).glob("step-*"))


def test_a_run_and_its_resume_leave_a_users_files_alone(cli, train):
    names = """.drafts/a .draft/a .draft-7/a .trash/a .trash-1000/files/a best dashboard.json .best
        .latest .config.yaml .metrics.jsonl step-1/a step-notes.txt"""
    write(mine := {f"run/{name}": name for name in names.split()})
    result = train().ok()
    assert "dashboard.json is left alone" in result.err
    assert "Best" not in result.out
    cli.resume("run --steps 4").ok()
    assert texts(mine) == mine
    assert saved("run") == ["step-000004", "step-1", "step-notes.txt"]
    cli.resume("run --steps 5 --keep-best --val-examples 2").fails(2, "best would be overwritten")


@pytest.mark.parametrize(
    "name", ["best", "best/a", "latest", ".keeper", ".lock", "config.yaml", "validation.jsonl"]
)
def test_a_file_that_has_one_of_the_runs_names_stops_it(train, name):
    write({f"run/{name}": "mine", "run/logs/rank-0.log": "Another program's."})
    train("--keep-best --val-examples 2").fails(2, f"{Path(name).parts[0]} would be overwritten")
    assert read("run") == {name: "mine", "logs/rank-0.log": "Another program's."}


def test_a_users_link_is_not_redirected(train):
    Path("run").mkdir()
    Path("run/latest").symlink_to("../unplugged/step-000009")
    train().fails(2, "latest would be overwritten")
    assert Path("run/latest").readlink() == Path("../unplugged/step-000009")


def test_what_a_user_adds_to_a_run_outlasts_its_resume(cli, train):
    train("--keep-checkpoints 0").ok()
    mine = {"run/step-000001/notes.txt": "good", "run/validation.jsonl": '{"prompt": "Hi"}\n'}
    write(mine | {"run/step-000002/.DS_Store": "", "run/step-000003/eval/report.html": "mine"})
    Path("run/step-000003/optimizer.safetensors").write_text("damaged")
    cli.resume("run --steps 4").fails(2, "validation.jsonl would be overwritten")
    assert texts(mine) == mine
    Path("run/validation.jsonl").unlink()
    result = cli.resume("run --steps 4 --keep-checkpoints 1").ok()
    assert "step-000001 is kept" in result.err
    assert saved("run") == ["step-000001", "step-000003.kept", "step-000004"]
    assert find_checkpoint(Path("run/step-000001")).manifest.step == 1
    assert Path("run/step-000003.kept/eval/report.html").read_text() == "mine"


def test_a_copied_run_keeps_its_best(cli, train):
    train("--keep-best --val-examples 2 --val-steps 1 --lr 30 --optimizer sgd").ok()
    best = Path("run/best").resolve().name
    shutil.copytree("run", "copy")
    cli.resume("copy --steps 5").ok()
    cli.resume("run --steps 5").ok()
    assert best in saved("copy") == saved("run")
    assert Path("copy/best").readlink() == Path("run/best").readlink()


def test_a_run_of_format_1_is_pruned_and_may_have_new_keys(cli):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    Path("lora/latest").symlink_to("step-000001")
    manifest = Path("lora/step-000001/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"written_by": "0.9"}))
    cli.resume("lora --device cpu --steps 2 --keep-checkpoints 1").ok()
    assert saved("lora") == ["step-000002"] == [Path("lora/latest").readlink().name]


def test_a_classifiers_card_may_have_new_keys(tmp_path):
    stored = ROOT / "tests/fixtures/classifier-1"
    card = json.loads((stored / "config.json").read_text()) | {"written_by": "0.9"}
    write({tmp_path / "config.json": json.dumps(card)})
    assert read_card(tmp_path) == read_card(stored)


@pytest.mark.parametrize("kind", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_a_plot_of_ours(cli, kind):
    write({"run/metrics.jsonl": '{"step": 1, "loss": 2}\n', f"figure.{kind}": "mine"})
    cli.command(f"plot run --out figure.{kind}").fails(2, "would be overwritten")
    assert Path(f"figure.{kind}").read_text() == "mine"
    cli.command(f"plot run --out new.{kind}").ok()
    cli.command(f"plot run --out new.{kind}").ok()


def test_a_plot_with_no_name_takes_a_free_one(cli):
    write({"run/metrics.jsonl": '{"step": 1, "loss": 2}\n', "run/curves.png": "mine"})
    for _ in range(2):
        assert "curves-2.png" in cli.command("plot run").ok().out
    assert Path("run/curves.png").read_text() == "mine"


def test_old_runs_are_forgotten_but_not_a_users_folder_beside_them(jobs, monkeypatch):
    monkeypatch.setattr(registry, "KEPT_ENDED", 0)
    write({"home/live/concert/take-1.wav": "mine", "home/live/ended/snapshot.json": "{}"})
    with registry.RegistryEntry.of("new").hold("1-a"):
        assert sorted(path.name for path in Path("home/live").iterdir()) == ["concert", "new"]
