"""Either half of a fleet outlives the other, and two that both went on end with one history.

The long matrix is run with: ALL_FAULTS=1 pytest tests/training/test_halves.py
"""

import itertools
import os
import re
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from mlxcluster.training.checkpoints import find_checkpoint, saved_steps
from mlxcluster.training.run_folder import JOURNALS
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
from tests.support.jobs import MLXCLUSTER, TOKEN, finish, free_port, until
from tests.support.matrices import ALL_FAULTS, long_matrix
from tests.support.runs import column, completions, lines, read, steps, write_rows

pytestmark = [needs_posix, needs_mlx]

WON, LOST = "This side keeps its history", "This side takes over that history"
VERDICT = r"have met again\. (.*?)\. This side"
QUICK = "--timeout 1.5"


@pytest.fixture(autouse=True)
def inputs(jobs, monkeypatch):
    write_inputs(monkeypatch)


@pytest.fixture
def quick_steps(monkeypatch):
    monkeypatch.setenv("STEP_S", "0.03")


def last_step(folder):
    return steps(folder)[-1]["step"]


def hold(host):
    """It stays alive, but begins no step."""
    Path(f"held-{host}").unlink(missing_ok=True)
    Path(f"hold-{host}").touch()
    until(Path(f"held-{host}").exists)


def cut(on, nodes, ranks=1):
    """Until the hosts 0 and 1 have each gone on."""
    on.switch.run("ip link set port1 down")
    for host in (0, 1):
        await_step(nodes.folder(host), ranks)


def get_ahead(nodes, host):
    """By so much that the other cannot catch up before they have met. That one is left on hold."""
    hold(1 - host)
    goal = last_step(nodes.folder(1 - host)) + 60
    until(lambda: last_step(nodes.folder(host)) > goal)


def heal(on, nodes, ranks=2):
    on.switch.run("ip link set port1 up")
    for host in (0, 1):
        Path(f"hold-{host}").unlink(missing_ok=True)
    await_step(nodes.folder(0), ranks)


def stop(on, nodes):
    on(0, "stop lab").finish().ok()
    return [result.ok() for result in finish(nodes.jobs.values())]


def by_hand(jobs, prefixes, address, flags):
    """Two ranks in one working folder."""
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": address, "MASTER_PORT": free_port()}
    ranks = [
        jobs.start(
            [*prefix, *MLXCLUSTER, *shlex.split(f"{TRAIN} {flags}")],
            **place | {"RANK": rank, "HOST": rank, "MLXCLUSTER_TOKEN": TOKEN},
        )
        for rank, prefix in enumerate(prefixes)
    ]
    await_step("run", 2)
    return ranks


def assert_one_history(*folders):
    for journal in JOURNALS:
        assert len({str(lines(folder / journal)) for folder in folders}) == 1
    done = column(steps(folders[0]), "step")
    assert done == list(range(1, len(done) + 1))


@pytest.mark.timeout(3000 if ALL_FAULTS else 600)
def test_grpo_on_two_hosts_outlives_each_in_turn(on, jobs, tiny, monkeypatch):
    """With ALL_FAULTS=1, each host meets each fault at each phase of a step."""
    monkeypatch.setenv("STEP_S", "0.4")
    write_rows("posts.jsonl", [{"prompt": f"Post {i}", "completion": "A"} for i in range(60)])
    reward = "def odd(completions):\n    return [sum(x.encode()) % 7 for x in completions]\n"
    Path("plain_reward.py").write_text(reward)
    Path("reward.py").write_text(f"import faults\n{reward}")
    grpo = (
        f"train --algo grpo --model {tiny('llama')} --data posts.jsonl --reward reward.py:odd "
        "--group-size 2 --prompts-per-step 2 --max-tokens 3 --optimizer sgd --momentum 0.9 "
        "--lr 0.003 --lr-schedule constant --dtype fp32 --backend mlx --device cpu "
        "--val-examples 2 --val-steps 4 --checkpoint-steps 3 --steps 1000000 --out run"
    )
    nodes = Nodes(on, "--timeout 2", count=2, train=grpo)
    faults = [
        ("sampling", "SIGKILL", 0),
        ("exchanging", "SIGKILL", 1),
        ("updating", "SIGSTOP", 0),
        ("saving", "cut", 1),
    ]
    if ALL_FAULTS:
        faults = itertools.product(PHASES, HOWS, (0, 1))
    for phase, how, victim in faults:
        verdicts = [job.output()[1].count("have met again") for job in nodes.jobs.values()]
        strike(f"host {victim}", phase, how)
        for host in (0, 1) if how == "cut" else [1 - victim]:
            await_step(nodes.folder(host), 1)
        nodes.bring_back(victim, how)
        await_step(nodes.folder(1 - victim), 2)
        if how == "cut":
            said = [
                nodes.jobs[x].wait_for("met again", verdicts[x] + 1).output()[1] for x in (0, 1)
            ]
            assert len({re.findall(VERDICT, text)[-1] for text in said}) == 1
            assert {re.findall(f"{WON}|{LOST}", text)[-1] for text in said} == {WON, LOST}

    stop(on, nodes)
    assert_one_history(*map(nodes.folder, (0, 1)))
    flags = f"--reward plain_reward.py:odd --steps {last_step('run')} --out alone"
    jobs.mlxcluster(grpo.replace("--reward reward.py:odd", "") + f" {flags}").finish().ok()
    assert completions("run") == completions("alone")
    validated = column(lines("run/validation.jsonl"), "step")
    assert validated == column(lines("alone/validation.jsonl"), "step")[: len(validated)]
    oracle = load_file("alone/latest/adapters/adapter_model.safetensors")
    assert max(abs(x).max() for name, x in oracle.items() if "lora_B" in name) > 1e-3
    for host in (0, 1):  # Each has been killed, and has come back to work on a copy of the model.
        config = read(nodes.folder(host) / "latest/adapters/adapter_config.json")
        base = Path(config["base_model_name_or_path"])
        assert base.is_dir() and (base == tiny("llama")) == (host == 0)
        weights = load_file(nodes.folder(host) / "latest/adapters/adapter_model.safetensors")
        for name, x in oracle.items():
            np.testing.assert_allclose(weights[name], x, atol=1e-5)


@pytest.mark.usefixtures("quick_steps")
@pytest.mark.parametrize(
    ("winner", "flags"),
    [
        (1, ""),
        pytest.param(0, "", marks=long_matrix),
        pytest.param(1, "--parallel fsdp", marks=long_matrix),
        pytest.param(0, "--parallel fsdp", marks=long_matrix),
    ],
)
def test_the_side_that_is_further_along_wins(on, jobs, winner, flags):
    """And the first node cannot call the other, as behind a laptop's firewall."""
    on.hosts[1].refuse_calls_from("10.1.0.1")
    nodes = Nodes(on, f"{QUICK} --keep-best --keep-checkpoints 0 {flags}", count=2)
    won, lost = nodes.folder(winner), nodes.folder(1 - winner)
    cut(on, nodes)
    fork = last_step(lost)
    until(lambda: last_step(lost) > fork + 10)
    get_ahead(nodes, winner)
    history, dead_end = steps(won), {x for x in saved_steps(lost) if x > fork}
    heal(on, nodes)
    hold(0)

    assert steps(lost)[: len(history)] == history
    assert dead_end
    assert dead_end.intersection(saved_steps(lost)) <= {
        find_checkpoint(lost / "best").manifest.step
    }
    assert find_checkpoint(lost / "latest").manifest.step >= len(history)
    assert len({(folder / "best").resolve().name for folder in (won, lost)}) == 1
    Path("hold-0").unlink()
    said = [result.err for result in stop(on, nodes)]
    assert WON in said[winner] and LOST in said[1 - winner]
    [verdict] = {found for text in said for found in re.findall(VERDICT, text)}
    ahead, behind = map(int, re.findall(r"further along.* step (\d+) against (\d+)", verdict)[0])
    assert fork < behind < ahead == column(steps(won), "world_size").index(2, len(history))
    assert_one_history(won, lost)
    assert_undisturbed(jobs, "run")


@pytest.mark.usefixtures("quick_steps")
@long_matrix
def test_a_side_that_finished_while_apart_gives_its_result_when_it_joins_again(on, jobs):
    nodes = Nodes(on, f"{QUICK} --steps 200", count=2)
    on.switch.run("ip link set port0 down")
    await_step(nodes.folder(1), 1)
    hold(1)
    assert " run/latest" in nodes.jobs[0].finish().ok().out
    history = steps("run")
    on.switch.run("ip link set port0 up")
    Path("seeking-0").unlink()
    nodes.join(0)
    until(Path("seeking-0").exists)
    Path("hold-1").unlink()
    first, second = (result.ok().err for result in finish(nodes.jobs.values()))
    assert WON in first and LOST in second
    assert steps("run") == history
    assert_one_history(*map(nodes.folder, (0, 1)))
    assert_undisturbed(jobs, nodes.folder(1))


@pytest.mark.usefixtures("quick_steps")
@long_matrix
def test_a_laptop_that_wakes_after_the_other_has_finished_finishes_by_itself(on, jobs):
    nodes = Nodes(on, f"{QUICK} --steps 60", count=2)
    strike("host 0", "sampling", "SIGSTOP")
    assert f"{nodes.folder(1)}/latest" in nodes.jobs[1].finish().ok().out
    nodes.signal(0, signal.SIGCONT)
    nodes.jobs[0].finish().ok()
    assert last_step("run") == last_step(nodes.folder(1)) == 60
    assert_undisturbed(jobs, "run")


@long_matrix
def test_a_node_that_joined_one_side_finds_the_other_when_its_host_has_gone(on, jobs):
    nodes = Nodes(on, QUICK, count=2)
    cut(on, nodes)
    nodes.join(2)
    await_step("run", 2)
    strike("host 0", "committed", "SIGKILL")
    await_step(nodes.folder(2), 1)
    on.switch.run("ip link set port1 up")
    await_step(nodes.folder(2), 2)
    del nodes.jobs[0]
    on(2, "stop lab").finish().ok()
    for result in finish(nodes.jobs.values()):
        assert "have met again" in result.ok().err
    assert_one_history(*map(nodes.folder, (1, 2)))
    assert_undisturbed(jobs, nodes.folder(2))


@long_matrix
@pytest.mark.parametrize("flags", ["", "--parallel fsdp"])
def test_four_nodes_split_in_two_and_meet_again(on, jobs, flags):
    """Each host has two, with one state folder."""
    started = [on(0, f"{TRAIN} -n 4 --name lab --timeout 3 {flags}")]
    for count, host in enumerate((0, 1, 1), 2):
        started.append(on(host, "join lab --backend mlx"))
        started[0].wait_for(f"{count} of 4")
    await_step("run", 4)
    folders = [Path("run"), *Path().glob("home-*/runs/*/run")]
    assert len(folders) == 4
    on.switch.run("ip link set port1 down")
    for folder in folders:
        await_step(folder, 2)
    on.switch.run("ip link set port1 up")
    await_step("run", 4)
    on(0, "stop lab").finish().ok()
    for result in finish(started):
        assert "have met again" in result.ok().err
    assert_one_history(*folders)
    assert_undisturbed(jobs, "run")


def test_of_two_sides_that_share_a_disk_one_writes(on, jobs):
    """The tie-breaker has the folder after a cut, and the other once that one is frozen."""
    ranks = by_hand(jobs, [host.prefix for host in on.hosts[:2]], "10.1.0.1", QUICK)
    on.switch.run("ip link set port1 down")
    ranks[1].wait_for("Other nodes have the run folder")
    await_step("run", 1)
    on.switch.run("ip link set port1 up")
    await_step("run", 2)

    strike("host 0", "committed", "SIGSTOP")
    await_step("run", 1)
    on.switch.run("ip link set port1 down")
    os.killpg(ranks[0].process.pid, signal.SIGCONT)
    ranks[0].wait_for("Other nodes have the run folder")
    await_step("run", 1)
    on.switch.run("ip link set port1 up")
    await_step("run", 2)
    jobs.mlxcluster("stop").finish().ok()
    assert [result.ok().err.count("going on with 1 rank") for result in finish(ranks)] == [1, 1]
    assert_one_history(Path("run"))
    assert_undisturbed(jobs, "run")


@long_matrix
@pytest.mark.usefixtures("quick_steps")
def test_a_local_rank_goes_on_while_the_first_is_frozen(jobs):
    """It goes back to the start, so the state that the first one wakes with has lost its lines."""
    flags = f"--local 2 {QUICK} --parallel syncps --checkpoint-steps 0"
    job = jobs.mlxcluster(f"{TRAIN} {flags}")
    until(lambda: len(steps("run")) > 100)
    ranks = job.process.children()
    strike(0, "committed", "SIGSTOP")
    job.wait_for("Going back to the start")
    for rank in ranks:
        rank.resume()
    await_step("run", 2)
    jobs.mlxcluster("stop").finish().ok()
    job.finish().ok()
    assert_one_history(Path("run"))
    assert_undisturbed(jobs, "run")


@long_matrix
def test_a_run_that_starts_below_min_nodes_may_grow_but_not_shrink(on):
    nodes = Nodes(on, "--min-nodes 3", count=1)
    nodes.join(1)
    await_step("run", 2)
    strike("host 1", "committed", "SIGKILL")
    nodes.jobs[0].finish().fails(1, "That leaves 1, and --min-nodes is 3")


def test_a_rank_that_wakes_after_its_run_was_resumed_writes_nothing(jobs):
    ranks = by_hand(jobs, [[], []], "127.0.0.1", f"{QUICK} --rejoin-timeout 1")
    strike("host 1", "sampling", "SIGSTOP")
    await_step("run", 1)
    ranks[0].process.send_signal(signal.SIGINT)
    resumed = jobs.mlxcluster(printed_command(ranks[0].finish().fails(130).err))
    await_step("run", 1)
    ranks[1].process.resume()
    assert "is saved" not in ranks[1].finish().fails(1, "Other nodes have the run folder").err
    resumed.process.send_signal(signal.SIGINT)
    resumed.finish().fails(130)
    assert_one_history(Path("run"))


def test_a_side_that_is_stopped_while_apart_says_that_the_other_may_go_on(on, jobs):
    nodes = Nodes(on, QUICK, count=2)
    cut(on, nodes)
    on(0, "stop lab").finish().ok()
    assert "may be going on with this run" in nodes.jobs[0].finish().ok().err
    warned = jobs.mlxcluster("train -r run --dry-run").finish().ok().err
    assert re.search(f"run was left behind.*{nodes.folder(1)}", warned)


def test_a_folder_that_is_resumed_while_its_node_waits_to_rejoin_is_left_alone(on, jobs):
    nodes = Nodes(on, QUICK, count=2)
    until(lambda: saved_steps(Path("run")))
    nodes.signal(0, signal.SIGKILL)
    await_step(nodes.folder(1), 1)
    hold(1)
    nodes.join(0)
    until(Path("seeking-0").exists)
    goal = last_step("run") + 4
    jobs.mlxcluster(f"train -r run --local 1 --lr 0.5 --steps {goal}").finish().ok()
    resumed = steps("run"), saved_steps(Path("run"))
    Path("hold-1").unlink()
    await_step(nodes.folder(1), 2)
    stop(on, nodes)
    assert (steps("run"), saved_steps(Path("run"))) == resumed


@long_matrix
def test_a_joiner_leaves_alone_each_folder_of_its_own_that_was_resumed(on, jobs):
    nodes, resumed = Nodes(on, QUICK, count=2), {}
    for _ in range(2):
        await_step("run", 2)
        nodes.jobs[1].process.send_signal(signal.SIGINT)
        command = printed_command(nodes.jobs[1].finish().fails(130).err)
        folder = shlex.split(command)[2]
        on(1, f"{command} --name own --lr 0.5 --steps {last_step(folder) + 4}").finish().ok()
        resumed[folder] = steps(folder)
        nodes.join(1)
    await_step("run", 2)
    stop(on, nodes)
    assert {folder: steps(folder) for folder in resumed} == resumed


def test_the_side_that_took_a_folder_from_a_frozen_one_keeps_it_once_that_has_ended(jobs):
    ranks = by_hand(jobs, [[], []], "127.0.0.1", QUICK)
    until(lambda: saved_steps(Path("run")))
    strike("host 0", "committed", "SIGSTOP")
    await_step("run", 1)
    ranks[0].process.kill()
    ranks[0].finish()
    for _ in range(2):  # The first may have begun before that.
        await_step("run", 1)
    hold(1)
    resume = f"train -r run --steps {last_step('run') + 1}"
    jobs.mlxcluster(resume).finish().fails(2, "A run is writing to")


def test_a_side_whose_folder_another_run_has_taken_ends(jobs):
    ranks = by_hand(jobs, [[], []], "127.0.0.1", QUICK)
    until(lambda: saved_steps(Path("run")))
    strike("host 0", "committed", "SIGSTOP")
    await_step("run", 1)
    hold(1)
    ranks[0].process.kill()
    ranks[0].finish()
    jobs.mlxcluster(f"train -r run --steps {last_step('run') + 1}").finish().ok()
    Path("hold-1").unlink()
    ranks[1].finish().fails(1, "Another run has taken")
    assert_one_history(Path("run"))
