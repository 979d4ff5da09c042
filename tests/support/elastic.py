"""Runs whose nodes are struck by `site/faults.py`, and the undisturbed run to compare them with."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import ROOT
from tests.support.jobs import until
from tests.support.runs import column, lines, steps

CODE = "orange kettle"
TRAIN = (
    "train --algo pretrain --model model.py:bigram --data corpus.txt --seq-len 8 --batch-size 6 "
    "--optimizer sgd --momentum 0.9 --lr 0.02 --lr-schedule constant --dtype fp32 --backend mlx "
    "--device cpu --val-examples 6 --val-steps 4 --checkpoint-steps 3 --steps 1000000 --out run"
)
PHASES = ["sampling", "exchanging", "updating", "committing", "committed", "saving", "validating"]
HOWS = ["SIGKILL", "SIGSTOP", "cut"]


def write_inputs(monkeypatch):
    monkeypatch.setenv("FAULT", str(Path("armed").resolve()))
    monkeypatch.setenv("MLXCLUSTER_CODE", CODE)
    Path("corpus.txt").write_text("".join(f"Line {i} of the corpus.\n" for i in range(200)))
    model = (ROOT / "scripts/examples/model.py").read_text()
    Path("plain.py").write_text(model)
    Path("model.py").write_text(f"{model}\nimport faults\n")


def strike(rank, phase, how):
    """Gives the host that it struck."""
    Path("struck").unlink(missing_ok=True)
    Path("armed").write_text(json.dumps([rank, phase, how]))
    until(Path("struck").exists)
    return Path("struck").read_text()


def await_step(folder, ranks):
    """A new one, taken by that many."""
    done = len(steps(folder))
    until(lambda: column(steps(folder)[done:], "world_size")[-1:] == [ranks])


def printed_command(text):
    """The one resume command in it, as a user would copy it, less the program's name."""
    [command] = re.findall(r"mlxcluster (train -r .*)", text)
    return command


def assert_undisturbed(jobs, folder):
    found = lines(f"{folder}/metrics.jsonl")
    flags = f"--model plain.py:bigram --steps {found[-1]['step']} --checkpoint-steps 0 --out alone"
    jobs.mlxcluster(f"{TRAIN} {flags}").finish().ok()
    expected = lines("alone/metrics.jsonl")[: len(found)]  # A run that is stopped skips the last.
    assert column(found, "step") == column(expected, "step")
    for name in ("loss", "val_loss"):
        ours, theirs = ([line.get(name, 0) for line in some] for some in (found, expected))
        assert ours == pytest.approx(theirs, abs=1e-4)
    weights, oracle = (load_file(f"{run}/latest/model.safetensors") for run in (folder, "alone"))
    for name, x in oracle.items():
        np.testing.assert_allclose(weights[name], x, atol=1e-4)


class Nodes:
    """One on each host. The run was started on host 0."""

    def __init__(self, on, flags="", count=3, train=TRAIN):
        self._on, self.jobs = on, {0: on(0, f"{train} -n {count} --name lab {flags}", HOST=0)}
        for host in range(1, count):
            self.join(host)
            self.jobs[0].wait_for(f"{host + 1} of {count}")
        until(lambda: steps("run"))

    def join(self, host):
        self.jobs[host] = self._on(host, "join lab --backend mlx", HOST=host)

    def signal(self, host, number):
        os.killpg(self.jobs[host].process.pid, number)

    def bring_back(self, host, how):
        if how == "SIGKILL":
            self.join(host)
        elif how == "SIGSTOP":
            self.signal(host, signal.SIGCONT)
        else:
            self._on.hosts[host].run("ip link set eth0 up")

    def lose_and_regain(self, rank, phase, how):
        """Of three nodes: two must take a step without that one, and then all three another."""
        victim = int(strike(rank, phase, how))
        survivor = self.folder((victim + 1) % 3)
        await_step(survivor, 2)
        self.bring_back(victim, how)
        await_step(survivor, 3)

    def folder(self, host):
        return next(Path(f"home-{host}/runs").glob("*/run")) if host else Path("run")
