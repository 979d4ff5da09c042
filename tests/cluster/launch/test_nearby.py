"""`-n` and `join`, on hosts that have state folders and working folders of their own."""

import json
import os
import re
import signal
import stat
from pathlib import Path

import pytest

from tests.support import ROOT, needs_mlx
from tests.support.git import git
from tests.support.jobs import finish, said, until
from tests.support.runs import all_gone, column, read, steps

CODE = {"MLXCLUSTER_CODE": "orange kettle"}


@needs_mlx
def test_three_hosts_find_each_other_and_train_as_one_process_would(on, cli, tiny):
    Path("own").mkdir()
    Path("posts.jsonl").rename("own/posts.jsonl")
    Path("own/words.py").write_text("def count(text): return len(set(text))")
    Path("own/reward.py").write_text(
        "import words\nf = lambda completions: [*map(words.count, completions)]"
    )
    cli.train("--data own/posts.jsonl --reward own/reward.py:f --backend torch --out alone").ok()
    hidden = [Path("own").resolve(), tiny("llama")]  # The agents have no data, reward or model.

    first = on(0, "train --config alone/config.yaml --backend mlx -n 3 --name lab --out run")
    [code] = re.findall(
        r"Pairing code: (\d{4}-\d{4})", first.wait_for("Without multicast").output()[1]
    )
    agents = [
        on(1, f"join --backend mlx --code {code}", hiding=hidden),
        on(2, "join LAB", hiding=hidden, MLXCLUSTER_CODE=code.replace("-", " ")),
    ]
    assert "2 x mlx:cpu" in first.finish(400).ok().out
    assert all("The job is done" in result.ok().err for result in finish(agents))
    assert column(steps("run"), "world_size") == [3, 3, 3]
    expected = column(steps("alone"), "grad_norm")
    assert column(steps("run"), "grad_norm") == pytest.approx(expected, rel=1e-3)
    assert code not in Path("run/config.yaml").read_text()

    # They are paired now, and have the model. A checkpoint travels too.
    first = on(0, "eval reward --checkpoint-dir run --backend mlx -n 2 --out shared")
    assert "Fetching" in on(1, "join --backend mlx", hiding=hidden).finish(400).ok().err
    first.finish().ok()
    cli.command("eval reward --checkpoint-dir run --backend mlx --out single").ok()
    assert read("shared/rollouts.json") == read("single/rollouts.json")


def test_a_script_comes_with_its_folder_and_nothing_else(on, jobs):
    files = [
        "code/data/a.txt",
        "code/b.log",
        "code/keep.log",
        "code/.env",
        "code/data/key.pem",
        "code/env/pyvenv.cfg",
        "private",
    ]
    for name in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    git("init")
    Path(".gitignore").write_text("*.pem")
    Path("code/.gitignore").write_text("*.log\r\n")
    Path("code/.mlxclusterignore").write_text("!keep.log")
    Path("code/link").symlink_to("../private")
    body = """
        from pathlib import Path
        mine = sorted(str(path) for path in Path().rglob("*") if path.is_file())
        group.send(len(mine), 0)
        say(mine if group.rank else group.recv(1))
    """
    script = jobs.script(body, "code/main.py")
    stayer = on(1, "join --stay", **CODE)
    for _ in range(2):
        assert said(first := on(0, f"start {script} -n 2", **CODE).finish()) == [3]
    assert "2 files ignored by git (b.log, data/key.pem)" in first.err
    out, err = stayer.wait_for("The job is done", 2).output()
    assert out.count('["code/data/a.txt", "code/keep.log", "code/main.py"]') == 2
    assert err.count("Fetching") == 1
    assert list(Path("home-1/runs").iterdir()) == []


def test_wrong_codes_and_a_missing_package_get_nowhere_and_the_job_waits_on(on, jobs):
    Path("site").mkdir()
    Path("site/only_here.py").touch()
    Path("code").mkdir()
    script = jobs.script("import only_here\nsay(group.all_reduce(1))", "code/main.py")
    has_it = {"PYTHONPATH": os.pathsep.join([str(Path("site").resolve()), str(ROOT)])}
    first = on(0, f"start {script} -n 2", **CODE, **has_it)

    on(1, "join").finish().fails(2, "not paired", "--code")
    on(1, "join --code 1111-2222").finish().fails(2, "not the code")
    assert not Path("home-1/peers.json").exists()
    on(1, "join", **CODE).finish().fails(1, "imports only_here")
    first.wait_for("cannot take part")
    assert said(on(1, "join", **has_it).finish(), first.finish()) == [2, 2]
    assert stat.S_IMODE(Path("home-1/peers.json").stat().st_mode) == 0o600

    assert re.search(r"\b[0-9a-f]{12}\b", on(0, "peers").finish().ok().out)
    assert "None" in on(0, "peers --forget all").finish().ok().out
    on(0, f"start {script} -n 2")
    on(1, "join").finish().fails(2, "not paired")


def test_without_multicast_an_address_works_and_the_timeout_says_so(on, jobs):
    for port in range(3):
        on.switch.run(f"bridge link set dev port{port} mcast_flood off")
    Path("code").mkdir()
    first = on(0, f"start {jobs.script('say(group.size)', 'code/main.py')} -n 2", **CODE)
    [line] = re.findall(
        r"Without multicast: mlxcluster (.*)", first.wait_for("multicast").output()[1]
    )
    on(1, "join --join-timeout 2").finish().fails(1, "join HOST:PORT")
    assert said(on(1, line, **CODE).finish(), first.finish()) == [2, 2]


def test_status_follows_nodes_that_come_and_go_and_an_interface_that_does(on, jobs):
    def nearby():
        found = json.loads(on(2, "status --json").finish().ok().out)
        return [(c["name"], c["nodes"], c["wanted"], c["addresses"]) for c in found]

    Path("code").mkdir()
    on.hosts[0].run("ip link set eth0 down")
    first = on(0, f"start {jobs.script('', 'code/main.py')} -n 3 --name 'Café [b]'", **CODE)
    first.wait_for("multicast")
    assert nearby() == []
    on.hosts[0].run("ip link set eth0 up")
    agent = on(1, "join", **CODE).wait_for("Waiting, with 2 of 3")
    until(lambda: nearby() == [("Café [b]", 2, 3, ["10.1.0.1"])])
    agent.process.kill()
    first.wait_for("has left: 1 of 3")
    assert re.search(r"Café \[b\] +\S+ +\d of 3 +0 min", on(2, "status").finish().ok().out)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_either_side_is_stopped_the_other_says_so_and_no_rank_stays(on, jobs, victim):
    Path("code").mkdir()
    script = jobs.script(
        "print('going')\nwhile True: group.barrier(); time.sleep(0.01)", "code/main.py"
    )
    nodes = [on(0, f"start {script} -n 2", **CODE), on(1, "join", **CODE)]
    ranks = [rank for node in nodes for rank in node.wait_for("going").process.children()]
    os.killpg(nodes[victim].process.pid, signal.SIGINT)
    nodes[victim].finish(30).fails(130)
    nodes[1 - victim].finish(30).fails(1, "interrupted")
    assert all_gone(ranks)
