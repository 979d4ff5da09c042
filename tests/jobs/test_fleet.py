"""`up`, `join` and their clients, on hosts that share no files but for the test's markers."""

import json
import re
import runpy
import shlex
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT
from tests.support.jobs import MLXCLUSTER, finish, until
from tests.support.runs import all_gone

EXAMPLES = ROOT / "scripts/examples/jobs"
PROBED = {}


@pytest.fixture
def on(jobs, lab):
    """`on(i, line)` runs mlxcluster, or with a .py first that script, on host i."""
    hosts = lab.hosts(4)
    lab.switch(hosts)

    def run(i, line, **env):
        home, words = Path(f"home-{i}").resolve(), shlex.split(line)
        for probed in Path().glob("home-*/jobs/resources.json"):  # It is slow, and one machine.
            PROBED["text"] = probed.read_text() or PROBED.get("text")
        if PROBED and not home.exists():
            (home / "jobs").mkdir(parents=True)
            (home / "jobs/resources.json").write_text(PROBED["text"])
        program = [sys.executable] if words[0].endswith(".py") else MLXCLUSTER
        return jobs.start([*hosts[i].prefix, *program, *words], MLXCLUSTER_HOME=home, **env)

    run.json = lambda i, line: json.loads(run(i, f"{line} --json").finish().ok().out)
    return run


def test_a_shell_job_a_map_a_sweep_and_the_trainer(on, capfd, monkeypatch):
    shutil.copytree(EXAMPLES, "code")
    up = on(0, "up --name lab --cores 1").wait_for("mlxcluster.connect(")
    invitation = up.output()[0]
    by_name, by_address = re.findall(r"mlxcluster (join .*)", invitation)
    variables = dict(x.split("=") for x in re.findall(r"export (.*)", invitation)[0].split())
    workers = [on(1, f"{by_name} --cores 2"), on(2, f"{by_address} --cores 2")]
    up.wait_for("has joined", 2)

    # Host 3 is a stranger.
    report = "submit --source code/report --input code/sales.csv:sales.csv -- bash report.sh"
    address = {"MLXCLUSTER_QUEUE": variables["MLXCLUSTER_QUEUE"]}
    on(3, f"{report.replace('submit', 'submit --target cluster')}").finish().fails(2, "not paired")
    on(3, "job list", **address, MLXCLUSTER_CODE="1111-2222").finish().fails(2, "not its token")
    on(3, re.sub(r"\w+$", "0" * 32, by_address)).finish().fails(2, "has the fingerprint")
    on(3, "job logs 1", **address).finish().fails(2, "not paired")
    assert "submitted" not in up.output()[1]

    assert "east,200" in on(3, report, **variables).finish().ok().out
    assert Path("outputs/totals.csv").read_text() == "east,200\nnorth,165\nsouth,100\n"
    connect = re.findall(r"mlxcluster.connect.*", invitation)[0]
    Path("code/pi.py").write_text(f"import mlxcluster\n{connect}\nimport pi_numpy")
    assert "pi is about 3.14" in on(3, "code/pi.py").finish().ok().out
    assert "The best learning rate is 0.3" in on(1, "code/sweep.py").finish().ok().out

    out = on(3, "code/trainer_torch.py --nodes 2 --devices 2", **address).finish(400).ok().out
    monkeypatch.setattr(sys, "argv", ["trainer_torch.py"])
    alone = runpy.run_path("code/trainer_torch.py")
    [path] = re.findall(r"Saved (.*)", out)
    returned = alone["Classifier"].load_from_checkpoint(path)
    sys.modules["torch"].testing.assert_close(returned.state_dict(), alone["model"].state_dict())
    numbers = [float(x) for x in re.findall(r"Accuracy (\S+), weights of norm (\S+)", out)[0]]
    accuracy = alone["trainer"].callback_metrics["val_accuracy"]
    assert numbers == pytest.approx([accuracy, alone["norm"].item()], abs=1e-3)

    jobs = on.json(2, "job list")
    assert {job["state"] for job in jobs} == {"succeeded"}
    assert [(job["tasks"], len(job["workers"])) for job in (jobs[1], jobs[-1])] == [(8, 3), (1, 2)]
    assert re.search(r"succeeded +Classifier in", on(3, "dashboard lab").finish().ok().out)
    assert "Stopped" in on(0, "stop").finish().ok().out
    up.finish().ok()
    for worker in workers:
        worker.wait_for("keeps calling").process.send_signal(signal.SIGINT)
    assert [result.code for result in finish(workers)] == [130, 130]


def test_killed_workers_and_a_killed_queue_lose_no_job_and_repeat_none_unnoticed(on):
    here, code = Path.cwd(), {"MLXCLUSTER_CODE": "orange kettle"}

    def submit(name, flags=""):
        script = f"""echo $$ >> {here}/{name}; echo begun
            until [ -e {here}/{name}.go ]; do sleep 0.1; done; echo over; touch outputs/{name}"""
        return on(0, f"submit --name {name} {flags} -- sh -c {shlex.quote(script)}")

    def starts(name):
        return [int(pid) for pid in Path(name).read_text().split()] if Path(name).exists() else []

    up = on(0, "up --cores 1 --memory 1GB", **code).wait_for("is up")
    assert "orange" not in up.output()[0]
    doomed = on(1, "join 10.1.0.1:47470 --cores 2 --memory 4GB", **code).wait_for("Working for")
    retried = submit("retried", "--retries 1 --memory 2GB").wait_for("begun")
    fragile = submit("fragile", "--memory 2GB").wait_for("begun")
    on(2, "join 10.1.0.1:47470 --cores 1", **code).wait_for("Working for")
    orphans = [psutil.Process(*starts(name)) for name in ("retried", "fragile")]
    doomed.process.kill()
    assert all_gone(orphans)
    fragile.finish().fails(1, "may have run in part, and that worker was lost")
    retried.wait_for("Attempt 2 of 2").wait_for("begun", 2)

    own = submit("own").wait_for("begun")
    queued = submit("queued").wait_for("waits for")
    up.process.kill()
    assert all_gone([psutil.Process(pid) for pid in starts("own") if psutil.pid_exists(pid)])
    for name in ("retried", "queued"):  # The first now ends while there is no queue to tell.
        Path(f"{name}.go").touch()
    until(lambda: not psutil.pid_exists(starts("retried")[1]))
    on(0, "up --cores 1")

    assert retried.finish().ok().out.split() == ["begun", "begun", "over"]
    assert queued.finish().ok().out.split() == ["begun", "over"]
    own.finish().fails(1, "may have run in part, and that worker ended with the queue")
    assert sorted(x.name for x in Path("outputs").iterdir()) == ["queued", "retried"]
    attempts = {job["name"]: job["attempts"] for job in on.json(2, "job list")}
    assert attempts == {"retried": 2, "fragile": 1, "own": 1, "queued": 1}
    assert attempts == {name: len(starts(name)) for name in attempts}

    interrupted = submit("interrupted").wait_for("begun")
    process = psutil.Process(*starts("interrupted"))
    interrupted.process.send_signal(signal.SIGINT)
    interrupted.finish().fails(130)
    assert all_gone([process], timeout_s=0)
