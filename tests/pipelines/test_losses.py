"""A lost stage costs no finished step."""

import itertools
from pathlib import Path

import pytest

from mlxcluster.training.checkpoints import saved_steps
from tests.pipelines.parts import GRPO, REWARD, assert_same_run, limit_for
from tests.support import needs_mlx, needs_posix
from tests.support.elastic import CODE, Nodes, await_step, printed_command, strike
from tests.support.jobs import finish, until
from tests.support.matrices import ALL_FAULTS, long_matrix
from tests.support.runs import column, steps, train_in_threads

pytestmark = [needs_posix, needs_mlx]


@pytest.fixture
def flags(built, jobs, monkeypatch):
    monkeypatch.setenv("FAULT", str(Path("armed").resolve()))
    monkeypatch.setenv("MLXCLUSTER_CODE", CODE)
    monkeypatch.setenv("STEP_S", "0.4")
    Path("faulty.py").write_text(f"import faults\n{REWARD}")
    small = "--prompts-per-step 2 --group-size 2 --max-tokens 4 --val-examples 0 --lr 0.002"
    return f"{GRPO} --model {built('dense')} --quantize 4 {small} --checkpoint-steps 0"


def endless(flags):
    flags = flags.replace("reward.py", "faulty.py")
    return f"train {flags} --backend mlx --steps 1000000 --timeout 2 --out run"


def assert_undisturbed(flags, run):
    done = column(steps(run), "step")
    assert done == list(range(1, len(done) + 1))
    train_in_threads(["mlx"], f"{flags} --steps {len(done)} --out alone")
    assert_same_run(run, "alone")


def test_the_others_take_the_layers_of_a_stage_that_is_killed_or_frozen(on, flags):
    """With ALL_FAULTS=1, each stage meets each fault in each phase."""
    faults = [
        (2, "backpropagating", "SIGSTOP"),
        (0, "decoding", "SIGKILL"),
    ]
    if ALL_FAULTS:
        phases = "decoding", "backpropagating"
        faults = itertools.product(range(3), phases, ("SIGKILL", "SIGSTOP"))
    nodes = Nodes(on, "--parallel pipeline", train=endless(flags))
    for fault in faults:
        nodes.lose_and_regain(*fault)
    on(1, "stop lab").finish().ok()
    for result in finish(nodes.jobs.values()):
        assert "Going back" not in result.ok().err
    assert "The layers are reassigned" in nodes.jobs[1].output()[1]
    assert_undisturbed(flags, "run")


def test_stages_with_no_room_for_more_save_and_wait(on, flags):
    nodes = Nodes(on, limit_for(flags, stages=2), count=2, train=endless(flags))
    strike(1, "decoding", "SIGKILL")
    nodes.jobs[0].wait_for("Waiting for a node to join. The job does not fit")
    assert list(saved_steps(Path("run"))) == [steps("run")[-1]["step"]]
    nodes.join(1)
    await_step("run", 2)
    on(0, "stop lab").finish().ok()
    assert "-n 1" not in printed_command(finish(nodes.jobs.values())[0].ok().out)
    assert_undisturbed(flags, "run")


@long_matrix
def test_local_stages_with_no_room_save_and_say_how_to_resume(jobs, flags):
    job = jobs.mlxcluster(f"{endless(flags)} --local 2 {limit_for(flags, stages=2)}")
    until(lambda: steps("run"))
    strike(0, "backpropagating", "SIGKILL")
    assert printed_command(job.finish().fails(1, "left cannot go on", "does not fit").err)
    assert list(saved_steps(Path("run"))) == [steps("run")[-1]["step"]]


def test_a_lone_survivor_says_that_a_stage_took_trained_weights_with_it(jobs, flags):
    job = jobs.mlxcluster(
        f"{endless(flags)} --quantize none --lora-rank 0 --local 2 --parallel pipeline"
    )
    until(lambda: steps("run"))
    strike(1, "decoding", "SIGKILL")
    job.wait_for("Part of the state is lost. Going back to the start")
    until(lambda: column(steps("run"), "world_size")[:1] == [1])
    jobs.mlxcluster("stop").finish().ok()
    job.finish().ok()
