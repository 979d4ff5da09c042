"""Each resume command that is printed is run, as it stands."""

import re
import shutil
import signal
from pathlib import Path

import pytest

from mlxcluster.settings import read_yaml
from mlxcluster.training.resuming import resume_command
from tests.support import needs_mlx, needs_posix
from tests.support.elastic import (
    TRAIN,
    Nodes,
    assert_undisturbed,
    await_step,
    printed_command,
    strike,
    write_inputs,
)
from tests.support.jobs import finish, until
from tests.support.matrices import long_matrix
from tests.support.runs import column, steps, write_rows

pytestmark = [needs_posix, needs_mlx]


@pytest.fixture(autouse=True)
def inputs(jobs, monkeypatch):
    write_inputs(monkeypatch)


def interrupt_once_it_steps(job, folder):
    await_step(folder, 1)
    job.process.send_signal(signal.SIGINT)
    return job.finish().fails(130).err


def test_the_second_of_two_machines_gives_up_on_the_first(on, jobs):
    """It resumes on its own backend, since it may not have the first one's."""
    first = on(0, f"{TRAIN} -n 2 --name lab --min-nodes 2 --backend torch", HOST=0)
    second = on(1, "join lab --backend mlx", HOST=1)
    until(lambda: steps("run"))
    strike("host 0", "committed", "SIGKILL")
    said = second.finish().fails(1, "--min-nodes is 2").err
    first.finish()
    [folder] = Path("home-1/runs").glob("*/run")
    before = steps(folder)
    assert set(column(before, "world_size")) == {2}

    resumed = on(1, printed_command(said))
    await_step(folder, 1)
    on(2, "join lab --backend mlx")  # It still takes whoever comes.
    await_step(folder, 2)
    on(1, "stop lab").finish().ok()
    assert re.search("Ranks +mlx:", resumed.finish().ok().out)
    assert steps(folder)[: len(before)] == before
    assert column(steps(folder), "step") == list(range(1, len(steps(folder)) + 1))


@long_matrix
def test_a_joiner_resumes_from_its_own_copies_of_an_adapter_and_its_base(on, jobs, tiny):
    shutil.copytree(tiny("llama"), "base")
    write_rows("posts.jsonl", [{"prompt": f"Post {i}", "completion": "A"} for i in range(60)])
    Path("reward.py").write_text("def size(completions):\n    return [*map(len, completions)]\n")
    train = "train --data posts.jsonl --dtype fp32 --backend mlx --device cpu --val-examples 0"
    jobs.mlxcluster(f"{train} --algo sft --model base --steps 1 --out sft").finish().ok()
    grpo = "--model sft/latest --reward reward.py:size --max-tokens 3 --steps 100000 --out run"
    nodes = Nodes(on, grpo, count=2, train=train)
    nodes.signal(1, signal.SIGKILL)
    await_step("run", 1)
    nodes.join(1)  # It is sent the same files again.
    await_step("run", 2)
    nodes.signal(0, signal.SIGKILL)
    said = interrupt_once_it_steps(nodes.jobs[1], nodes.folder(1))
    for name in ("base", "sft", "posts.jsonl", "reward.py"):
        Path(name).rename(f"{name}.gone")
    interrupt_once_it_steps(on(1, printed_command(said)), nodes.folder(1))
    latest = nodes.folder(1).resolve() / "latest"
    on(1, f"generate --model {latest} --backend mlx --max-tokens 2 --prompt Hi").finish().ok()


def test_what_stop_a_refusal_and_the_summary_offer_needs_no_other_node(on, jobs):
    nodes = Nodes(on, count=2)
    stopped = on(0, "stop lab").finish().ok().out
    summary = finish(nodes.jobs.values())[0].ok().out
    refused = jobs.mlxcluster(TRAIN).finish().fails(2, "holds another run").err
    assert printed_command(summary) == printed_command(refused)
    assert printed_command(stopped).replace(f"{Path.cwd()}/", "") == printed_command(summary)
    interrupt_once_it_steps(on(0, printed_command(stopped)), "run")
    assert_undisturbed(jobs, "run")


def test_a_finished_run_is_trained_on(jobs):
    out = "-a run's folder"
    said = jobs.mlxcluster(f'{TRAIN} --steps 2 "--out={out}"').finish().ok().out
    jobs.mlxcluster(printed_command(said)).finish().ok()
    assert column(steps(out), "step") == [1, 2, 3, 4]


def test_a_hostfile_with_a_lost_host_is_not_read_again(jobs):
    Path("hosts").write_text("localhost slots=2")
    job = jobs.mlxcluster(f"{TRAIN} --hostfile hosts --min-nodes 2")
    until(lambda: steps("run"))
    strike(0, "committed", "SIGKILL")
    said = job.finish().fails(1, "--min-nodes is 2").err
    interrupt_once_it_steps(jobs.mlxcluster(printed_command(said)), "run")
    assert_undisturbed(jobs, "run")


def test_a_run_of_fit_is_resumed_by_its_script(jobs):
    body = """
        from mlxcluster.backends.mlx.setup import nn

        data = np.eye(4, dtype=np.float32), np.ones((4, 1), np.float32)
        mlxcluster.fit(nn.Linear(4, 1), nn.losses.mse_loss, data, steps=10**6, ARGUMENTS)
    """

    def start(arguments):
        script = jobs.script(body.replace("ARGUMENTS", arguments), init="")
        return jobs.mlxcluster(f"run {script} --backend mlx")

    job = start("out='run'")
    until(lambda: steps("run"))
    said = jobs.mlxcluster("stop").finish().ok().out
    job.finish().ok()
    done = steps("run")
    interrupt_once_it_steps(start(re.search("mlxcluster.fit, with (.*)", said)[1]), "run")
    assert steps("run")[: len(done)] == done


@pytest.mark.parametrize(
    ("config", "ranks", "expected"),
    [
        ("local: mlx,torch", 1, "mlxcluster train -r run"),
        ("nodes: 1", 3, "mlxcluster train -r run"),
        ("nodes: 3\nparallel: pipeline", 3, "mlxcluster train -r run"),  # One may be too small.
        ("nodes: 3\nparallel: pipeline", 2, "mlxcluster train -r run -n 2"),
        ("hostfile: hosts", 2, "mlxcluster train -r run"),
        ("hostfile: moved", 2, "mlxcluster train -r run --local 1"),
        (
            "reward: ['python:reward:1']",
            1,
            "the same call of mlxcluster.train, with resume_checkpoint='run'",
        ),
    ],
)
def test_ranks_are_named_only_where_the_stored_ones_would_not_do(config, ranks, expected):
    Path("hosts").write_text("studio\njetson")
    Path("config.yaml").write_text(config)
    assert resume_command(Path("run"), read_yaml(Path("config.yaml")), ranks, None) == expected
