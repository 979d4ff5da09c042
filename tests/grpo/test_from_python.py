"""`mlxcluster.train(...)` is the command."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import mlxcluster
from tests.support import ROOT, needs_mlx
from tests.support.runs import column, completions, lines, steps

ROWS = [{"prompt": f"Post {i}: " + "la " * (i % 7), "completion": f"A {i}"} for i in range(60)]
SMALL = {"steps": 3, "group_size": 4, "prompts_per_step": 3, "max_tokens": 12, "target_tokens": 5}
SMALL |= {"val_examples": 3, "dtype": "fp32", "device": "cpu", "lr": 0.01}

# Rank 1 is given too little memory. Ranks 2 and 3 run out of it, where a rank can take on less and
# where it cannot.
SCRIPT = """
import os
import sys

import mlxcluster
from applications.grpo.objective import GrpoObjective
from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.lm import Predictor


def starve(owner, name, after):
    method, calls = getattr(owner, name), []

    def starved(*arguments):
        calls.append(None)
        if len(calls) > after:
            bytearray(1 << 60)
        return method(*arguments)

    setattr(owner, name, starved)


if (rank := read_rank_env().rank) == 1:
    os.environ["MLXCLUSTER_MAX_MEMORY"] = "1MB"
elif rank == 2:
    starve(GrpoObjective, "gradient_sums", after=1)
elif rank == 3:
    starve(Predictor, "generate", after=3)


def first_token(completion_ids):
    return [ids[0] / 100 for ids in completion_ids]


if __name__ == "__main__":
    print(mlxcluster.train(model=sys.argv[1], data="posts.jsonl", reward=first_token, **{}))
"""


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("MLXCLUSTER_HOME", str(tmp_path / "home"))


def test_rows_and_functions_train_as_files_and_flags_do(cli, tiny):
    Path("own.py").write_text("def f(completion_ids): return [x[0] / 9 for x in completion_ids]")
    cli.train("--reward own.py:f:0.5 --reward length@2-3 --mask-truncated").ok()

    scale = 9
    rewards = [
        (lambda completion_ids: [x[0] / scale for x in completion_ids], 0.5),
        ("length", 1, range(2, 4)),
    ]
    given = {"model": tiny("llama"), "mask_truncated": True, **SMALL, "steps": 2}
    run = mlxcluster.train(data=iter(ROWS), reward=rewards, **given)
    assert mlxcluster.train(resume_checkpoint=run, steps=3) == run
    assert completions(run) == completions("run")
    for name in ("reward", "grad_norm"):
        assert column(steps(run), name) == pytest.approx(column(steps("run"), name))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"step": 3}, "Did you mean steps"),
        ({"data": [{"prompt": object()}]}, "Row 1 of data"),
        ({"data": {"prompt": ["a"]}}, "Pass a list of rows"),
        ({"reward": [3]}, "A reward is a function"),
        ({"reward": lambda completions: [], "local": 2}, "at the top level of a .py file"),
        ({"reward": "python:gone"}, "existed only in the program"),
    ],
)
def test_bad_arguments(cli, tiny, given, message):
    with pytest.raises(mlxcluster.ClusterError, match=message):
        mlxcluster.train(**{"model": tiny("llama"), "data": ROWS} | given)


def test_the_example_trains_on_its_own_rewards(cli, tiny):
    example = (ROOT / "scripts/examples/own_task.py").read_text().replace("steps=12", "steps=2")
    model = tiny("llama").as_posix()
    Path("own.py").write_text(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model))
    run = runpy.run_path("own.py", run_name="__main__")["run"]
    assert (run / "latest/adapters").is_dir()
    for step in steps(run):
        assert step["reward"] == pytest.approx(step["reward_on_topic"] + step["reward_brief"] / 2)
    assert len(steps(run)) == 2


def test_a_script_with_no_main_guard_is_told_so(cli):
    Path("bare.py").write_text("import mlxcluster\ndef f(): pass\nmlxcluster.train(reward=f)")
    cli.train("--reward bare.py:f").fails(2, 'if __name__ == "__main__"')


@needs_mlx
def test_a_script_starts_its_ranks_and_outlives_those_that_run_out_of_memory(cli, tiny):
    given = SMALL | {"local": ["mlx"] * 4, "balance": False, "val_examples": 0}
    Path("own.py").write_text(SCRIPT.format(given))
    done = subprocess.run(
        [sys.executable, "own.py", tiny("llama")], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    for why in ("MLXCLUSTER_MAX_MEMORY", "ran out of memory. Lower", "on a single sequence"):
        assert why in done.stderr
    run = done.stdout.splitlines()[-1]
    assert column(steps(run), "world_size") == [3, 2, 1]
    cli.train("--reward own.py:first_token --backend mlx").ok()
    assert completions(run) == completions("run")
    assert {line.get("rank") for line in lines(f"{run}/rollouts.jsonl")} == {0, 1, 2, None}
