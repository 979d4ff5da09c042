"""Nodes that differ where they must not, are alike where they should differ, or lose a cable."""

import json
import shutil
import time
from pathlib import Path

import pytest

from mlxcluster import __version__
from tests.support import LIGHT_BACKEND, ROOT
from tests.support.jobs import MLXCLUSTER, TOKEN, finish, free_port, said, until
from tests.support.matrices import long_matrix
from tests.support.runs import SMALL, write_rows

CODE = {"MLXCLUSTER_CODE": "orange kettle"}


@pytest.fixture
def other_release(jobs):
    """The variables for a process that has a copy of the package, with another version."""
    shutil.copytree(
        ROOT / "mlxcluster", "old/mlxcluster", ignore=shutil.ignore_patterns("__pycache__")
    )
    file = Path("old/mlxcluster/__init__.py")
    file.write_text(file.read_text("utf-8").replace(__version__, "0.0.1"), "utf-8")
    return {"PYTHONPATH": Path("old").resolve()}


def test_ranks_of_two_releases_are_told_both(jobs, other_release):
    ranks = jobs.by_hand("", [[], []], each=lambda rank: other_release if rank else {})
    for result in finish(ranks):
        assert result.code == 1
        assert f"version: rank 0 has {__version__}, and rank 1" in result.err
        assert "has 0.0.1" in result.err


def test_another_release_is_turned_away_and_clones_of_one_node_are_told_apart(
    on, jobs, other_release
):
    Path("code").mkdir()
    script = jobs.script("say(group.all_reduce(group.rank))", "code/main.py")
    first = on(0, f"start {script} -n 3 --name lab", **CODE)
    both = f"mlxcluster 0.0.1, and the first node {__version__}"
    on(1, "join lab", **CODE, **other_release).finish().fails(1, both)
    first.wait_for(both)
    shutil.copytree("home-1", "home-2")  # The hosts have one name, too.
    assert said(*finish([on(1, "join lab"), on(2, "join lab"), first])) == [3, 3, 3]


@pytest.mark.parametrize("what", ["data", "model"])
def test_training_on_other_data_or_another_model_is_refused_with_both(jobs, cli, tiny, what):
    write_rows("other.jsonl", [{"prompt": f"Other {i}", "completion": "A"} for i in range(60)])
    same = f"train --algo grpo --model {tiny('llama')} --data posts.jsonl {SMALL}".split()
    same += ["--backend", LIGHT_BACKEND]
    other = [f"--{what}", "other.jsonl" if what == "data" else tiny("qwen2")]
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "MLXCLUSTER_TOKEN": TOKEN}
    ranks = [
        jobs.start([*MLXCLUSTER, *same, *other * rank], RANK=rank, WORLD_SIZE=2, **rendezvous)
        for rank in range(2)
    ]
    for result in finish(ranks):
        result.fails(1, "Ranks differ in", what, "rank 0 (", "rank 1 (")
    assert not Path("run/metrics.jsonl").exists()


@long_matrix
def test_discovery_goes_on_after_both_ends_lose_their_interface_for_a_while(on, jobs):
    def names():
        return [x["name"] for x in json.loads(on(2, "status --json").finish().ok().out)]

    def set_links(state):
        for host in on.hosts[:2]:
            host.run(f"ip link set eth0 {state}")

    Path("code").mkdir()
    script = jobs.script("say(group.size)", "code/main.py")
    on(0, f"start {script} -n 2 --name early")
    agent = on(1, "join late", **CODE)
    until(lambda: names() == ["early"])
    set_links("down")
    time.sleep(1.5)
    set_links("up")
    until(lambda: names() == ["early"])
    assert said(*finish([on(0, f"start {script} -n 2 --name late", **CODE), agent])) == [2, 2]
