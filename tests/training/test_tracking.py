import shlex
import signal
from pathlib import Path

import pytest

from mlxcluster.cluster import telemetry
from mlxcluster.training import tracking as module
from mlxcluster.training.tracking import TrackingSettings, tracking
from tests.support import needs, needs_posix
from tests.support.git import git
from tests.support.leaks import files_holding
from tests.support.tracked import history, keep_offline

pytestmark = needs("wandb")
ON = TrackingSettings(wandb=True, wandb_project="digits")


@pytest.fixture(autouse=True)
def offline(jobs, tmp_path, monkeypatch):
    keep_offline(monkeypatch, tmp_path)


def test_metrics_layers_and_hardware_arrive_and_a_resume_is_the_same_run(tmp_path, monkeypatch):
    with telemetry.watching("demo", "run"), tracking(ON, tmp_path, {"lr": 0.5}) as tracker:
        tracker.metrics({"step": 0, "val_loss": 2.5}, {})
        tracker.metrics({"step": 1, "loss": 2.0, "staleness": 3, "skipped": "why"}, {"h.0": 1.5})
    first = history(tmp_path)
    rows = [{k: x for k, x in row.items() if not k.startswith("_")} for row in first["rows"]]
    assert rows[0]["val/loss"] == 2.5
    assert rows[1].items() >= {"train/loss": 2, "train/staleness": 3, "grad_norm/h.0": 1.5}.items()
    [memory] = (x for name, x in rows[0].items() if name.endswith("/memory_bytes"))
    assert memory > 1e7
    assert first["axes"]["train/loss"] == "step"
    assert (first["source"]["project"], first["exit_code"]) == ("digits", 0)

    monkeypatch.delenv("WANDB_MODE")  # Nothing answers at its address, so it goes offline itself.
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    with pytest.raises(ZeroDivisionError), tracking(ON, tmp_path, {"lr": 0.1}) as tracker:
        tracker.metrics({"step": 2, "loss": 1.0}, {})
        raise ZeroDivisionError
    second = history(tmp_path)
    assert (second["run_id"], second["exit_code"]) == (first["run_id"], 1)
    assert [row["train/loss"] for row in second["rows"]] == [1]


def test_no_prompt_password_or_command_line_reaches_wandb(cli):
    git("init")
    git("remote add origin https://PRIVATE-token@127.0.0.1/PRIVATE.git")
    texts = {
        "--system-prompt": "PRIVATE system",
        "--prompt-template": "PRIVATE {prompt}",
        "--chat-template": "PRIVATE {% for m in messages %}{{ m.content }}{% endfor %}",
        "--chat-template-kwargs": '{"persona": "PRIVATE"}',
        "--judge-base-url": "http://me:PRIVATE@127.0.0.1:1/PRIVATE",
    }
    flags = shlex.join(word for pair in texts.items() for word in pair)
    cli.train(f"--wandb --steps 1 --val-examples 0 --reward length --backend torch {flags}").ok()
    assert "PRIVATE system" in Path("run/config.yaml").read_text()
    [record] = Path("run/wandb").glob("offline-*/*.wandb")
    for shown in (b"posts.jsonl", b"group_size", b"dapo"):
        assert shown in record.read_bytes()
    assert files_holding(b"PRIVATE", "run/wandb", *Path().glob("wandb_*")) == []


def test_a_client_that_fails_costs_one_warning(tmp_path, caplog):
    (tmp_path / "wandb").write_text("in the way")
    with tracking(ON, tmp_path, {}) as tracker:
        tracker.client.wait(120)
        for step in range(3):
            tracker.metrics({"step": step, "loss": 1.0}, {})
    [warning] = caplog.messages
    assert "Nothing more goes to W&B" in warning
    assert "File exists" in warning


@needs_posix
def test_a_frozen_client_holds_nothing_up(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(module, "MAX_UNSENT_LINES", 100)
    monkeypatch.setattr(module, "CLOSING_S", 0.1)
    tracker = module.Tracker(tmp_path, None, {})
    tracker.client.send_signal(signal.SIGSTOP)
    for step in range(5000):  # More than a pipe holds.
        tracker.metrics({"step": step, "loss": 1.0}, {"a layer's long name" * 5: 1.0})
    tracker.close(failed=False)
    assert tracker.client.returncode == -signal.SIGKILL
    [warning] = caplog.messages
    assert "does not keep up" in warning
