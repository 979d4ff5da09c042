"""However a run ends, it says why, keeps its work, and leaves no process behind."""

import os
import signal
import time
from pathlib import Path

import pytest

from mlxcluster.training.checkpoints import find_checkpoint
from tests.support import LIGHT_BACKEND, needs_posix
from tests.support.runs import all_gone, column, steps

pytestmark = needs_posix

TWO_RANKS = f"--local {LIGHT_BACKEND},{LIGHT_BACKEND} --checkpoint-steps 0"


def saved_step():
    return find_checkpoint(Path("run/latest")).manifest.step


@pytest.mark.parametrize("ranks", ["--backend torch", TWO_RANKS], ids=["alone", "two"])
def test_ctrl_c_saves_a_checkpoint_that_continues_the_unbroken_run(cli, ranks):
    process, children = cli.start(f"{ranks} --checkpoint-steps 0")
    os.killpg(process.pid, signal.SIGINT)
    cli.finish(process, 30).fails(130, "is saved. To go on: mlxcluster train -r run")
    assert all_gone(children)

    total = saved_step() + 1
    assert total > 2
    cli.resume(f"run --steps {total} --backend torch").ok()
    cli.train(f"--steps {total} --backend torch --out unbroken").ok()
    expected = column(steps("unbroken"), "grad_norm")
    assert column(steps("run"), "grad_norm") == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("victim", "how", "message"),
    [(0, "SIGKILL", "died or lost its connection"), (1, "SIGSTOP", "sent nothing for 5 s")],
)
def test_with_min_nodes_a_loss_ends_the_run_with_its_name(cli, victim, how, message):
    process, children = cli.start_light(f"{TWO_RANKS} --timeout 5 --min-nodes 2")
    children[victim].send_signal(getattr(signal, how))
    result = cli.finish(process, 40).fails(1, f"error: rank {victim} (", message, "--min-nodes")
    assert result.err.count("error:") == 1
    assert all_gone(children)
    assert saved_step() == steps("run")[-1]["step"]


def test_sigterm_frees_a_rank_that_is_blocked_on_a_frozen_one(cli):
    process, children = cli.start_light(f"{TWO_RANKS} --timeout 500")
    children[1].suspend()
    process.terminate()
    cli.finish(process, 30).fails(130, "is saved")
    assert all_gone(children)


def test_ranks_do_not_outlive_a_killed_launcher_and_listen_only_on_loopback(cli):
    process, children = cli.start_light(TWO_RANKS)
    links = [link for child in children for link in child.net_connections()]
    assert {link.laddr.ip for link in links} == {"127.0.0.1"}
    process.kill()
    process.wait()
    assert all_gone(children)
    assert saved_step() >= 2


def test_a_reward_that_raises_on_one_rank_stops_all_after_saving(cli):
    Path("rewards.py").write_text("""
import os

def tired(completions, **_):
    steps = open("run/metrics.jsonl").readlines() if os.path.exists("run/metrics.jsonl") else []
    if os.environ["MLXCLUSTER_LOCAL_RANK"] == "1" and len(steps) >= 2:
        raise KeyError("score")
    return [len(text) for text in completions]
""")
    flags = "--no-balance --steps 9 --val-examples 0 --reward rewards.py:tired"
    result = cli.train(f"{TWO_RANKS} {flags}")
    result.fails(
        1, "rewards.py:tired failed on posts.jsonl, line", "KeyError", "rewards.py, line 7"
    )
    assert saved_step() == 2


def test_sigterm_reaches_a_leader_that_is_blocked_in_a_reward(cli):
    Path("rewards.py").write_text("""
import os, time

def stuck(completions):
    while os.path.exists("block"):
        open("blocked", "w").close()
        time.sleep(600)
    return [len(text) for text in completions]
""")
    process, _ = cli.start(f"{TWO_RANKS} --prompts-per-step 1 --reward rewards.py:stuck")
    Path("block").touch()
    while not Path("blocked").exists():
        time.sleep(0.05)
    process.terminate()
    cli.finish(process, 30).fails(130, "is saved")
