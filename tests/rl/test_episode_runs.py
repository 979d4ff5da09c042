"""Runs with tools and environments: on fleets, through a loss and a resume, and evaluated."""

import functools
import shutil
import sys
from pathlib import Path

import pytest

import mlxcluster
from mlxcluster.cli.inputs import pack
from mlxcluster.cluster.telemetry import registry
from mlxcluster.tui.dashboard import pages
from tests.pipelines.parts import weights
from tests.rl import counter
from tests.support import needs_mlx
from tests.support.language_models import relative_error
from tests.support.matrices import long_matrix
from tests.support.runs import column, lines, read, steps, write_rows

SETTINGS = {"steps": 3, "group_size": 4, "prompts_per_step": 2, "max_tokens": 120, "lr": 0.05}
SETTINGS |= {"optimizer": "sgd", "lr_schedule": "constant", "val_examples": 2, "device": "cpu"}
FLAGS = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SETTINGS.items())
FLAGS += " --tools counter.py --environment counter.py:Counter --reward counter.py:effort"

# Rank 0 dies in its second batch of episodes, which is the first of training.
DYING = """
import os
from mlxcluster.cluster.launch.rank_env import read_rank_env

class Counter(Counter):
    rewarded = 0

    def get_reward(self):
        self.rewarded += 1
        if self.rewarded == 2 and read_rank_env().size > 1 and read_rank_env().rank == 0:
            os.kill(os.getpid(), 9)
        return super().get_reward()
"""
PROGRAM = """
if __name__ == "__main__":
    import mlxcluster

    own = dict(tools=[add], environment_factory=Counter, reward=effort)
    mlxcluster.train(nodes=2, backend="mlx", balance=False, **own, **{})
"""


@pytest.fixture
def train(cli, agent, tmp_path, monkeypatch):
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "home"))
    shutil.copy(counter.__file__, "counter.py")
    write_rows("goals.jsonl", [{"prompt": "Count.", "goal": goal} for goal in range(60)])
    start = f"train --algo grpo --model {agent()} --data goals.jsonl {FLAGS}"
    return lambda flags: cli.command(f"{start} {flags}").ok()


def assert_same(run, expected):
    ours, theirs = (lines(f"{x}/rollouts.jsonl") for x in (run, expected))
    assert sum(column(theirs, "tool_calls")) > 10
    for name in ("prompt", "messages", "rewards"):
        assert column(ours, name) == column(theirs, name)
    assert relative_error(weights(run), weights(expected)) < 1e-4


@needs_mlx
@pytest.mark.parametrize(
    ("fleet", "flags"),
    [("--no-balance", "--rollout-lag 1"), ("--parallel pipeline", "--quantize 8")],
)
def test_any_fleet_matches_one_process(train, fleet, flags):
    train(f"{flags} --backend mlx --out alone")
    train(f"{flags} --local torch,mlx {fleet} --out run")
    assert_same("run", "alone")
    if "pipeline" not in fleet:
        assert set(column(lines("run/rollouts.jsonl"), "rank")) == {0, 1}


@pytest.mark.parametrize(
    ("fleet", "quantize"),
    [
        ("torch,torch --no-balance", None),
        pytest.param(
            "torch,mlx --parallel pipeline --quantize 8", 8, marks=[needs_mlx, long_matrix]
        ),
    ],
)
def test_a_run_outlives_a_rank_and_resumes_and_python_gives_the_same(
    train, cli, agent, fleet, quantize
):
    with Path("counter.py").open("a") as file:
        file.write(DYING)
    assert "going on with 1 rank" in train(f"--local {fleet} --steps 2 --out run").err
    cli.resume("run --steps 3 --local 1").ok()
    mlxcluster.train(
        model=agent(),
        data="goals.jsonl",
        reward=counter.effort,
        tools=[counter.add],
        environment_factory=functools.partial(counter.Counter),
        backend="torch",
        quantize=quantize,
        out="alone",
        **SETTINGS,
    )
    assert_same("run", "alone")
    assert all(line["turns"] > 1 for line in steps("run"))


def test_evaluation_plays_the_run_s_environment_and_the_dashboard_shows_turns(train, cli):
    train("--steps 1 --backend torch --out run")
    evaluate = "eval reward --checkpoint-dir run --split all --num-examples 12 --batch-size 4"
    cli.command(f"{evaluate} --out alone").ok()
    cli.command(f"{evaluate} --out fleet --local 2").ok()
    rows = read("alone/rollouts.json")
    assert rows == read("fleet/rollouts.json")
    assert any(row["scores"]["tool_calls"] for row in rows)
    with Path("counter.py").open("a") as file:
        file.write("# Edited.")
    cli.command(f"{evaluate} --out alone").fails(2, "another version of the tools")
    for row in rows:
        start, goal = (int(word.strip(",.")) for word in row["document"].split()[2::2])
        calls = [x["function"] for m in row["messages"] for x in m.get("tool_calls", ())]
        count = start + sum(x["arguments"].get("by", 0) % 8 for x in calls)
        told = sum(len(m["content"]) for m in row["messages"] if m["role"] == "tool")
        assert row["scores"]["tokens"] + told <= SETTINGS["max_tokens"], "only the model's count"
        assert row["scores"]["reward_Counter"] == -abs(goal - count) / 10

    snapshot = registry.read_snapshot(Path("run", registry.IN_RUN_FOLDER))
    shown = ["".join(text for text, _ in line) for line in pages._whole_samples(snapshot, 500)]
    best = max(lines("run/rollouts.jsonl"), key=lambda line: line["reward"])
    assert shown[1] == "user       " + best["prompt"][0]["content"]
    told = [f"tool       {m['content']}" for m in best["messages"] if m["role"] == "tool"]
    assert told and [line for line in shown if line.startswith("tool ")][: len(told)] == told


@long_matrix
@needs_mlx
def test_a_program_s_tools_run_on_a_host_that_lacks_its_files(on, jobs, agent):
    Path("own").mkdir()
    write_rows("own/goals.jsonl", [{"prompt": "Count.", "goal": goal} for goal in range(60)])
    given = SETTINGS | {"model": str(agent()), "data": "own/goals.jsonl", "steps": 1, "out": "run"}
    Path("own/main.py").write_text(Path(counter.__file__).read_text() + PROGRAM.format(given))
    code, command = {"MLXCLUSTER_CODE": "1234-5678"}, [sys.executable, "own/main.py"]
    first = jobs.start([*on.hosts[0].prefix, *command], **code)
    on(1, "join --backend mlx", hiding=[Path("own").resolve()], **code).finish().ok()
    first.finish().ok()
    theirs = [line for line in lines("run/rollouts.jsonl") if line["rank"] == 1]
    assert sum(column(theirs, "tool_calls")) > 2 * sum(column(theirs, "tool_failures"))


def test_a_node_that_joins_is_sent_the_files(tmp_path):
    for name in ("a.py", "b.py"):
        (tmp_path / name).touch()
    values = {"tools": [f"{tmp_path}/a.py", "calculator"], "environment": [f"x={tmp_path}/b.py:B"]}
    assert {file.name for file in pack(values).files.values()} == {"a.py", "b.py"}
