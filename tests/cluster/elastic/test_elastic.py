"""A user's own loop outlives its ranks: `mlxcluster.elastic` and `ElasticTrainer`."""

import os
import re
import signal
import time
from pathlib import Path

import pytest

from tests.support import needs_posix
from tests.support.jobs import finish, said
from tests.support.matrices import long_matrix

pytestmark = needs_posix

CODE = {"MLXCLUSTER_CODE": "orange kettle"}
# The state is a hash of all steps in order, so a step that is lost or doubled shows.
COUNTING = """
    state, first_rank = {"hash": np.array([1]), "sizes": []}, group.rank

    def step(group, n):
        disturb(n, first_rank, group)
        mine = sum(n * i for i in range(group.rank, 12, group.size))
        state["hash"] = (state["hash"] * 31 + group.all_reduce(mine)) % 1000003
        if state["sizes"][-1:] != [group.size]:
            state["sizes"] = [*state["sizes"], group.size]
            print(f"with {group.size} ranks", flush=True)

    group = mlxcluster.elastic(step, steps=STEPS, save=lambda: state, load=state.update)
    assert group is mlxcluster.init()
    say([state["hash"].item(), state["sizes"]])
"""


def counting(disturb, steps=8):
    return f"\n    STEPS = {steps}\n    def disturb(n, rank, group): {disturb}\n{COUNTING}"


def undisturbed(steps=8):
    value = 1
    for n in range(steps):
        value = (value * 31 + 66 * n) % 1000003
    return value


def signalling(how, *faults):
    return f"(n, rank) in {faults} and os.kill(os.getpid(), signal.{how})"


@pytest.mark.parametrize(
    ("how", "faults", "sizes"),
    [
        ("SIGKILL", [(2, 0), (5, 1)], [3, 2, 1]),  # The launcher saw both exits.
        ("SIGSTOP", [(3, 0)], [3, 2]),
    ],
)
def test_local_ranks_go_on(jobs, how, faults, sizes):
    result = jobs.run(counting(signalling(how, *faults)), "--local 3 --timeout 3")
    assert said(result) == [[undisturbed(), sizes]] * sizes[-1]
    assert "going on with 2 ranks" in result.err


def test_a_rank_that_answers_but_stalls_is_dropped(jobs):
    body = counting("(n, rank) == (3, 1) and time.sleep(600)")
    assert said(jobs.run(body, "--local 3 --stall-timeout 3")) == [[undisturbed(), [3, 2]]] * 2


def test_min_nodes_and_an_exception_each_stop_all(jobs):
    killed = counting(signalling("SIGKILL", (2, 1)))
    jobs.run(killed, "--local 2 --min-nodes 2").fails(1, "rank 1 (", "--min-nodes is 2")
    result = jobs.run(counting("(n, rank) == (2, 1) and 1 / 0"), "--local 3")
    assert result.code == 1
    assert "ZeroDivisionError" in result.err
    assert "going on" not in result.err


def test_alone_it_is_a_plain_loop(jobs):
    assert said(jobs.run(counting("pass"), "")) == [[undisturbed(), [1]]]


def test_elastic_trainer_restarts_from_its_checkpoint(jobs):
    body = """
        import torch, torch_compat

        trainer, first_rank = torch_compat.ElasticTrainer(max_restarts=2), group.rank
        xs = torch.arange(24.0).reshape(6, 4).sin()

        def train(model, rank, size, steps, after=lambda step: None):
            inner = getattr(model, "module", model)
            for step in steps:
                inner.zero_grad()
                model(xs[rank::size]).square().mean().backward()
                getattr(model, "sync_gradients", lambda: None)()
                for weight in inner.parameters():
                    weight.data -= 0.1 * weight.grad
                after(step)
            return inner.weight.tolist()

        def fresh():
            torch.manual_seed(0)
            return torch.nn.Linear(4, 1)

        def fit():
            model, saved = fresh(), trainer.load_checkpoint()
            if saved:
                model.load_state_dict(saved["model"])

            def after(step):
                if (step, first_rank, trainer.restarts) == (2, 1, 0):
                    raise RuntimeError("a passing fault")
                if (step, first_rank) == (4, 0):
                    os.kill(os.getpid(), signal.SIGKILL)
                trainer.save_checkpoint({"model": model.state_dict(), "step": step + 1})

            place = torch_compat.get_rank(), torch_compat.get_world_size()
            steps = range(saved["step"] if saved else 0, 7)
            return train(torch_compat.DistributedWrapper(model), *place, steps, after)

        weights = trainer.fit(fit)
        say([weights, train(fresh(), 0, 1, range(7)), trainer.restarts])
    """
    [[[weights], [alone], restarts]] = said(jobs.run(body, "--local torch,torch"))
    assert weights == pytest.approx(alone, abs=1e-6)
    assert restarts == 2


def start_three(on, jobs, flags=""):
    """The steps go on until the test makes the file `enough`."""
    Path("code").mkdir()
    wait = f"os.path.exists({str(Path('enough').resolve())!r}) or time.sleep(0.2)"
    script = jobs.script(counting(wait, steps=600), "code/main.py")
    first = on(0, f"start {script} -n 3 --name lab --timeout 2 {flags}", **CODE)
    nodes = [first, on(1, "join", **CODE)]
    first.wait_for("2 of 3")
    return [node.wait_for("with 3 ranks") for node in (*nodes, on(2, "join", **CODE))]


def test_the_first_node_is_killed_and_returns_and_a_stranger_gets_nowhere(on, jobs):
    first, *others = start_three(on, jobs)
    os.killpg(first.process.pid, signal.SIGKILL)
    others[0].wait_for("This node now leads lab").wait_for("with 2 ranks")
    Path("home-0").rename("paired")
    for command in ("join", "stop lab", "dashboard lab"):
        on(0, command).finish().fails(2, "not paired")
    on(0, "join --code 1111-2222").finish().fails(2, "not the code")
    Path("home-0").rename("unpaired")
    Path("paired").rename("home-0")
    assert re.search(r"lab +● running", on(0, "dashboard lab").finish().ok().out)
    returned = on(0, "join").wait_for("with 3 ranks")
    Path("enough").touch()
    assert said(*finish([*others, returned])) == [[undisturbed(600), [3, 2, 3]]] * 3
    assert "What the job wrote on this node is in" in others[0].output()[1]


def test_after_a_split_one_side_goes_on_and_the_other_comes_back(on, jobs):
    nodes = start_three(on, jobs)
    on.switch.run("ip link set port0 down")
    nodes[0].wait_for("too few to go on")
    nodes[1].wait_for("going on with 2 ranks")
    on.switch.run("ip link set port0 up")
    nodes[1].wait_for("has joined; going on with 3 ranks")
    os.killpg(nodes[2].process.pid, signal.SIGINT)  # Only that one leaves.
    nodes.pop().finish().fails(130)
    Path("enough").touch()
    for value, sizes in said(*finish(nodes)):
        assert (value, sizes[:2], sizes[-1]) == (undisturbed(600), [3, 2], 2)


def test_a_node_that_stays_cut_off_gives_up_and_stop_ends_the_rest_from_outside(on, jobs):
    nodes = start_three(on, jobs, "--rejoin-timeout 1")
    on.switch.run("ip link set port2 down")
    nodes.pop().finish().fails(1, "did not come back in reach within 1 s")
    on.switch.run("ip link set port2 up")
    assert "Stopped  lab" in on(2, "stop lab").finish().ok().out
    [(value, sizes), other] = said(*finish(nodes))
    assert [value, sizes] == other
    assert sizes == [3, 2]


@pytest.mark.parametrize("either_half", [False, pytest.param(True, marks=long_matrix)])
def test_both_halves_of_a_script_go_on_only_if_it_says_that_they_may(on, jobs, either_half):
    Path("code").mkdir()
    wait = f"os.path.exists({str(Path('enough').resolve())!r}) or time.sleep(0.1)"
    body = counting(wait, steps=900)
    if either_half:
        body = body.replace("steps=STEPS", "steps=STEPS, either_half=True")
    script = jobs.script(body, "code/main.py")
    nodes = [on(0, f"start {script} -n 2 --name lab --timeout 1.5", **CODE), on(1, "join", **CODE)]
    nodes[1].wait_for("with 2 ranks")
    on.switch.run("ip link set port1 down")
    nodes[0].wait_for("with 1 ranks")
    nodes[1].wait_for("with 1 ranks" if either_half else "too few to go on")
    time.sleep(0 if either_half else 2)  # Longer than a half would wait.
    on.switch.run("ip link set port1 up")
    nodes[1].wait_for("has joined; going on with 2 ranks")
    Path("enough").touch()
    results = finish(nodes)
    assert said(*results) == [[undisturbed(900), [2, 1, 2]]] * 2
    assert ("with 1 ranks" in results[1].out) == either_half
    assert ["have met again" in result.err for result in results] == [either_half] * 2


def test_a_cluster_that_still_waits_can_be_stopped_from_a_paired_machine(on, jobs):
    Path("code").mkdir()
    first = on(0, f"start {jobs.script('', 'code/main.py')} -n 2 --name lab", **CODE)
    first.wait_for("multicast")
    assert "Stopped  lab" in on(1, "stop lab", **CODE).finish().ok().out
    first.finish().fails(130)


def test_ranks_from_a_hostfile_go_on(jobs):
    Path("hosts").write_text("localhost slots=3")
    result = jobs.run(counting(signalling("SIGKILL", (2, 0), (5, 1))), "--hostfile hosts")
    assert said(result) == [[undisturbed(), [3, 2, 1]]]
