"""Keeping W&B's real client offline, and reading its files back with its own reader."""

import json
import subprocess
import sys


def keep_offline(monkeypatch, folder):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(folder / name.lower()))
    for name in ("WANDB_API_KEY", "WANDB_PROJECT", "WANDB_RUN_ID"):
        monkeypatch.delenv(name, raising=False)


def history(run):
    """Of the newest start in a run folder."""
    command = [sys.executable, "-m", "wandb", "leet", "history", f"{run}/wandb", "--keys", "*"]
    return json.loads(subprocess.check_output(command, timeout=120))
