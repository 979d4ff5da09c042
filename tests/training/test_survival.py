"""`train` outlives its ranks, and ends with what one undisturbed process gets."""

import itertools
import os
import random
import re
import signal
from pathlib import Path

import pytest

from mlxcluster.training.checkpoints import saved_steps
from tests.support import needs_mlx, needs_posix
from tests.support.elastic import (
    HOWS,
    PHASES,
    TRAIN,
    Nodes,
    assert_undisturbed,
    await_step,
    printed_command,
    strike,
    write_inputs,
)
from tests.support.jobs import finish, until
from tests.support.matrices import ALL_FAULTS, long_matrix
from tests.support.runs import all_gone, column, completions, lines, steps

pytestmark = [needs_posix, needs_mlx]  # MLX ranks start in a fraction of torch's time.


@pytest.fixture(autouse=True)
def inputs(jobs, monkeypatch):
    write_inputs(monkeypatch)


def test_each_rank_is_killed_frozen_or_cut_off_at_each_phase(on, jobs):
    """Each rank meets each fault, and each phase occurs. With ALL_FAULTS=1, each triple does."""
    blows = list(itertools.product(range(3), HOWS))
    pairs = itertools.product(blows, PHASES) if ALL_FAULTS else zip(blows, itertools.cycle(PHASES))
    faults = [(rank, phase, how) for (rank, how), phase in pairs]
    random.Random(0).shuffle(faults)
    nodes = Nodes(on, "--timeout 1.5")
    for fault in faults:
        nodes.lose_and_regain(*fault)

    on(1, "stop lab").finish().ok()
    assert [result.code for result in finish(nodes.jobs.values())] == [0, 0, 0]
    assert "Saved    run/latest" in nodes.jobs[0].output()[0].replace(f"{Path.cwd()}/", "")
    assert len({(nodes.folder(host) / "metrics.jsonl").read_bytes() for host in range(3)}) == 1
    assert_undisturbed(jobs, "run")


def test_a_sharded_run_outlives_the_node_that_started_it(on, jobs):
    nodes = Nodes(on, "--parallel fsdp --checkpoint-steps 20")
    until(lambda: saved_steps(nodes.folder(1)))
    strike(0, "saving", "SIGKILL")
    heir = nodes.jobs[1].wait_for("has taken over").wait_for("Going back to the checkpoint")
    assert f"The run folder is {nodes.folder(1).resolve()}" in heir.output()[1]
    left_behind = jobs.mlxcluster("train -r run --dry-run").finish().ok().err
    assert re.search(f"run was left behind.*{nodes.folder(1)}", left_behind)

    await_step(nodes.folder(1), 2)
    nodes.join(0)
    await_step(nodes.folder(1), 3)
    on(0, "stop lab").finish().ok()
    for result in finish(nodes.jobs.values()):
        result.ok()
    assert "left behind" not in jobs.mlxcluster("train -r run --dry-run").finish().ok().err
    assert f"data: {Path('corpus.txt').resolve()}" in Path("run/config.yaml").read_text()
    assert_undisturbed(jobs, "run")


def test_the_smaller_side_of_a_split_saves_and_says_how_to_resume(on, jobs):
    nodes = Nodes(on, "--timeout 2 --rejoin-timeout 1 --checkpoint-steps 0")
    for host in (0, 1):
        os.killpg(nodes.jobs[host].process.pid, signal.SIGKILL)
    result = nodes.jobs[2].finish().fails(1, "too few to go on", "did not come back")
    resumed = on(2, printed_command(result.err))
    await_step(nodes.folder(2), 1)
    on(2, "stop lab").finish().ok()
    resumed.finish().ok()
    assert_undisturbed(jobs, nodes.folder(2))


@pytest.mark.parametrize(
    ("parallel", "victim", "how", "goes_back"),
    [
        ("dp", 0, "SIGSTOP", False),
        pytest.param("syncps", 1, "SIGKILL", False, marks=long_matrix),
        ("syncps", 0, "SIGKILL", True),
    ],
)
def test_local_ranks_go_on(jobs, parallel, victim, how, goes_back):
    flags = f"--local 3 --parallel {parallel} --timeout 2 --checkpoint-steps 0 --val-steps 1000"
    job = jobs.mlxcluster(f"{TRAIN} {flags}")
    until(lambda: steps("run"))
    ranks = job.process.children()
    strike(victim, "committed", how)
    await_step("run", 2)
    if how == "SIGSTOP":  # It was about to write a line to the folder that another now keeps.
        for rank in ranks:
            rank.resume()
        await_step("run", 3)
    jobs.mlxcluster("stop").finish().ok()
    result = job.finish().ok()
    assert ("Going back to the start, so" in result.err) == goes_back
    assert ("has taken over. The run folder is run" in result.err) == (victim == 0)
    assert result.out.count("Stopped") == 1
    assert all_gone(ranks)
    assert column(steps("run"), "step") == list(range(1, len(steps("run")) + 1))
    jobs.mlxcluster(
        f"{TRAIN} --steps {len(steps('run'))} --model plain.py:bigram --out alone"
    ).finish().ok()
    assert column(steps("run"), "loss") == pytest.approx(column(steps("alone"), "loss"), abs=1e-4)


@pytest.mark.parametrize(
    ("parallel", "victim", "goes_back"),
    [
        ("edp", 1, False),
        pytest.param("edp", 0, True, marks=long_matrix),
        ("diloco --local-steps 4", 0, False),
    ],
)
def test_asynchronous_ranks_go_on(jobs, parallel, victim, goes_back):
    job = jobs.mlxcluster(f"{TRAIN} --local 3 --parallel {parallel} --checkpoint-steps 0")
    until(lambda: steps("run"))
    strike(victim, "committed", "SIGKILL")
    await_step("run", 2)
    jobs.mlxcluster("stop").finish().ok()
    assert ("Going back to the start, so" in job.finish().ok().err) == goes_back
    assert column(steps("run"), "step") == list(range(1, len(steps("run")) + 1))


def test_a_run_is_resumed_with_n_and_takes_a_latecomer(on, jobs):
    jobs.mlxcluster(f"{TRAIN} --steps 4").finish().ok()
    nodes = [on(0, "train -r run --steps 1000000 --backend mlx -n 2 --name lab")]
    for host in (1, 2):
        nodes.append(on(host, "join lab --backend mlx"))
        await_step("run", host + 1)
    on(2, "stop lab").finish().ok()
    assert [result.code for result in finish(nodes)] == [0, 0, 0]
    assert_undisturbed(jobs, "run")


def test_grpo_goes_on_on_torch_when_its_mlx_leader_is_killed(cli):
    process, ranks = cli.start("--local mlx,torch --lr-schedule constant --max-time 1h")
    ranks[0].kill()
    await_step("run", 1)
    cli.command("stop").ok()
    assert "going on with 1 rank" in cli.finish(process).ok().err
    total = len(steps("run"))
    cli.train(f"--steps {total} --lr-schedule constant --backend torch --out alone").ok()
    assert column(lines("run/rollouts.jsonl"), "step") == sorted([*range(1, total + 1)] * 12)
    at_the_loss = column(steps("run"), "world_size").index(1) + 1
    assert completions("run")[: 12 * at_the_loss] == completions("alone")[: 12 * at_the_loss]


def test_max_time_saves_and_stops(jobs, cli):
    assert (
        "Stopped  at step 1 of 1000000" in cli.train("--steps 1000000 --max-time 0.001s").ok().out
    )
    assert [*saved_steps(Path("run"))] == [1]
    for bad in ("8", "soon", "-1h", "0m"):
        cli.train(f"--max-time={bad}").fails(2, "--max-time must be like 8h")


def test_ctrl_c_saves_a_sharded_run(jobs):
    job = jobs.mlxcluster(f"{TRAIN} --local 2 --parallel fsdp --checkpoint-steps 0")
    until(lambda: steps("run"))
    os.killpg(job.process.pid, signal.SIGINT)
    job.finish().fails(130, "is saved. To go on")
    assert max(saved_steps(Path("run"))) == steps("run")[-1]["step"]
