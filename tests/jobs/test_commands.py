"""`submit` and its fellow commands, against a queue and real workers on loopback."""

import contextlib
import json
import os
import re
import shlex
import sys
import threading
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest

import mlxcluster
from mlxcluster.cluster.telemetry import registry
from mlxcluster.errors import InputError
from mlxcluster.jobs import contact, identity, resources
from mlxcluster.jobs.client import Client
from mlxcluster.jobs.queue import outcomes
from mlxcluster.jobs.queue.publishing import publishing
from mlxcluster.jobs.queue.server import Server
from mlxcluster.jobs.spec import Spec
from mlxcluster.tui.dashboard import pages
from tests.support import needs_posix
from tests.support.disks import read, write
from tests.support.git import git
from tests.support.jobs import until
from tests.support.leaks import files_holding
from tests.support.runs import all_gone

pytestmark = needs_posix

AWKWARD = ["two words", 'it\'s "so"', "$(touch hacked); `x`", "-rf", "a..b", "é\n*", "a:b"]


def sh(command, script, flags=""):
    return command(f"submit {flags} -- sh -c", script)


def status(command, job):
    return json.loads(command(f"job status {job} --json").ok().out)


def test_files_go_out_and_output_code_and_files_come_back(queue, command):
    script = "#!/bin/sh\nfind . -type f | sort; echo oh >&2; cat d/*.csv > outputs/all; exit 7"
    write({"job/run.sh": script, "job/.env": "", "job/outputs/stale": "", "outputs/mine": "kept"})
    write({"a.csv": "a", "more/b.csv": "b", "outputs/all": "ab"})
    Path("job/run.sh").chmod(0o755)
    result = command("submit --source job/ --input a.csv:d/ --input more:d --name x -- ./run.sh")
    result.fails(
        7, "oh\n", "Brought back outputs/all", "Job 1 failed on head: it exited with code 7"
    )
    assert result.out.split() == ["./d/a.csv", "./d/b.csv", "./run.sh"]
    assert read("outputs") == {"all": "ab", "mine": "kept"}

    logs = command("job logs 1").ok()
    assert (logs.out, logs.err) == (result.out, "oh\n")
    lines = map(json.loads, command("job logs 1 --json").ok().out.splitlines())
    assert [line["text"] for line in lines if line["stream"] == "stderr"] == ["oh\n"]
    command("job logs 1 --follow").fails(7)
    command("job fetch 1 --out again").ok()
    assert read("again") == {"all": "ab"}
    assert re.search(r"1 +failed \(7\) +x +head", command("job list").ok().out)
    assert "head: chosen, with 2 of 2 cores" in command("job status 1").ok().out
    told = [event["text"] for event in json.loads(command("job events 1 --json").ok().out)]
    assert [text.split()[2] for text in told] == ["was", "started", "failed"]


def test_ignored_files_and_link_loops_stay_home_and_are_named(queue, command):
    write({".gitignore": "*.pem", "job/run": "", "job/key.pem": "PRIVATE KEY", "job/.env": ""})
    git("init")
    Path("job/loop").symlink_to("loop")
    os.mkfifo("job/pipe")
    result = command("submit --source job -- ls").ok()
    assert result.out.split() == ["outputs", "run"]
    for part in ("hidden (.env)", "ignored by git (key.pem)", "in a loop of links (loop)"):
        assert f"1 file {part}" in result.err
    assert "1 file not regular (pipe)" in result.err
    assert files_holding(b"PRIVATE KEY", "home") == []
    assert command("submit --input job/key.pem -- cat key.pem").ok().out == "PRIVATE KEY"


def test_awkward_names_and_arguments_stay_data(queue, command):
    write({f"job/{name}": name for name in AWKWARD[:3]} | {f"in/{x}": x for x in AWKWARD[3:]})
    inputs = [f"--input=in/{name}" for name in AWKWARD[3:]]
    copy = 'for name; do cp "./$name" outputs/; printf "%s\\0" "$name"; done'
    words = ["--source", "job", *inputs, "--name", "\x1b[2J[red]", "--", "sh", "-c", copy, "sh"]
    assert command("submit", *words, *AWKWARD).ok().out.split("\0")[:-1] == AWKWARD
    assert read("outputs") == {name: name for name in AWKWARD}
    assert not list(Path().rglob("hacked"))
    for line in ("job list", "job status 1"):
        assert "\\x1b[2J[red]" in command(line).ok().out


def test_links_and_dots_lead_nowhere_outside_the_jobs_folder(queue, command):
    write({"secret": "secret", "job/real": "real", "elsewhere/x": "untouched"})
    Path("job/leak").symlink_to("../secret")
    Path("job/alias").symlink_to("real")
    for name in ("../up", "/tmp/up", "a/../../up", "..\\up"):
        command("submit", "--input", f"secret:{name}", "--", "true").fails(2, "outside the job's")
    command("submit --input home/key.json -- true").fails(2, "keys")
    script = f"""ls; cd outputs; ln -s {Path("secret").resolve()} leak; ln -s / root; mkfifo pipe
        ln -s ../real inner; touch '..\\x'"""
    result = sh(command, script, "--source job").ok()
    assert result.out.split() == ["alias", "outputs", "real"]
    assert read("outputs") == {"inner": "real"}
    assert result.err.count("is left out") == 4
    assert "not followed" in sh(command, "rmdir outputs; ln -s .. outputs").ok().err

    Path("outputs/folder").symlink_to("../elsewhere")
    Path("outputs/x").symlink_to("../elsewhere/x")
    sh(command, "echo new > outputs/x").ok()
    sh(command, "mkdir outputs/folder; echo new > outputs/folder/x").fails(2, "job fetch")
    assert read("elsewhere") == {"x": "untouched"}


@pytest.mark.parametrize(
    ("line", "code", "phrase"),
    [
        ("submit echo hi", 2, "after --"),
        ("submit --memroy 1 -- true", 2, "Did you mean --memory?"),
        ("submit --memory lots -- true", 2, "512MB or 8GB"),
        ("submit --timeout 0 -- true", 2, "above 0"),
        ("submit --source nowhere -- true", 2, "--source nowhere is not a folder"),
        ("submit --source ~nobody9 -- true", 2, "--source ~nobody9 is not a folder"),
        ("submit --input ~nobody9 -- true", 2, "there is no ~nobody9"),
        ("submit --config ~nobody9 --out ~nobody9 -- true", 2, "~nobody9"),
        ("submit --input gone.csv:x -- true", 2, "there is no gone.csv"),
        ("submit --input a:x --input b:x -- true", 2, "the same file"),
        ("submit --input a:x --input b:x/y -- true", 2, "x would be both a file and a folder"),
        ("submit --out a -- true", 2, "a is not a folder"),
        ("submit --accelerator cuda --memory 1TB -- true", 2, "head: has 8 GB, has no cuda"),
        ("submit -- no-such-program", 127, "Cannot run no-such-program"),
        ("submit -- sh -c 'kill -9 $$'", 137, "signal 9"),
        ("job status", 2, "Name the job"),
        ("job cancel 5", 2, "There is no job 5"),
        ("job logs five", 2, "whole number"),
        ("job lsit", 2, "choose from"),
        ("gc --older-than soon", 2, "90s, 30m, 2h or 1d"),
    ],
)
def test_mistakes_are_explained(queue, command, line, code, phrase):
    write({"a": "", "b": ""})
    command(line).fails(code, phrase)


@pytest.mark.parametrize("end", ["cancel", "timeout", "exit", "leave"])
def test_however_a_job_ends_it_leaves_no_process(queue, command, end):
    pids, worker = Path("pids").resolve(), queue.add("big", cores=3)
    daemon = "setsid env -i " * (sys.platform == "linux")
    stubborn = 'trap "" TERM; ' * (end == "cancel")
    script = f"""({daemon}sh -c '{stubborn}echo $$ >> {pids}; exec sleep 600' &)
        sleep 600 & echo $! >> {pids}; until [ -e {pids}.go ]; do sleep 0.05; done"""
    job = sh(command, script, "--detach" + " --timeout 3" * (end == "timeout")).ok().out.strip()
    until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
    processes = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
    if end == "cancel":
        assert "is cancelled." in command(f"job cancel {job}").ok().out
    elif end == "exit":
        Path("pids.go").touch()
    elif end == "leave":
        worker.close()
    result = command(f"job logs {job} -f")
    assert result.code == {"cancel": 130, "timeout": 124, "exit": 0, "leave": 1}[end]
    assert all_gone(processes, timeout_s=0)


def test_a_retry_starts_afresh_and_is_told_of(queue, command):
    script = "ls outputs; touch outputs/$MLXCLUSTER_ATTEMPT; [ $MLXCLUSTER_ATTEMPT = 3 ]"
    result = sh(command, script, "--retries 2").ok()
    assert (result.out, result.err.count("follows")) == ("", 2)
    assert list(read("outputs")) == ["3"]
    sh(command, script, "--retries 1").fails(1, "Attempt 2 of 2 follows")


def test_nodes_are_ranks_and_their_outputs_are_merged(queue, command):
    queue.add("box", gpus=2)
    program = """if True:
        import os, mlxcluster
        group, node = mlxcluster.init(), os.environ["NODE_RANK"]
        print(group.rank, node, group.all_reduce(1), flush=True)
        for name, text in ((f"own-{node}", ""), ("same", "same"), ("clash", node)):
            open(f"outputs/{name}", "w").write(text)
    """
    assert sorted(command("submit -n 2 -- python -c", program).ok().out.splitlines()) == [
        "0 0 2",
        "1 1 2",
    ]
    both = {"own-0": "", "own-1": "", "same": "same", "clash": "0", "node-1/clash": "1"}
    assert read("outputs") == both
    ranks = sh(command, "echo $RANK/$WORLD_SIZE $LOCAL_RANK", "-n 2 --processes 2").ok().out
    assert sorted(ranks.splitlines()) == ["0/4 0", "1/4 1", "2/4 0", "3/4 1"]
    sh(command, "[ $RANK = 1 ] && exit 9; sleep 600", "-n 2").fails(9)

    sh(command, "sleep 600", "--accelerator cuda --detach").ok()
    assert sh(command, "echo $CUDA_VISIBLE_DEVICES", "--accelerator cuda").ok().out == "1\n"
    sh(command, "true", "--accelerator cuda --target local").fails(2, "head: has no cuda")


def test_output_survives_broken_connections_exactly_once_and_is_bounded(
    queue, command, monkeypatch
):
    go = Path("go").resolve()
    script = f"i=0; until [ -e {go} ]; do seq $((i+1)) $((i+=1000)); sleep 0.02; done; echo $i"
    sh(command, script, "--detach").ok()
    for _ in range(3):
        before = len(command("job logs 1").out)
        for link in queue._links.copy():
            link.close()
        until(lambda: len(command("job logs 1").out) > before + 20_000)  # noqa: B023
    go.touch()
    *numbers, last = map(int, command("job logs 1 -f").ok().out.split())
    assert numbers == list(range(1, last + 1))
    assert status(command, 1)["attempts"] == 1

    monkeypatch.setattr(outcomes, "MAX_OUTPUT_BYTES", 1 << 16)
    result = sh(command, "seq 500000").ok()
    assert len(result.out) < 1 << 18
    assert "the rest is dropped" in result.err


def test_gc_removes_only_what_has_ended_long_enough_ago(queue, command):
    write({"data": "x" * 5000})
    queue.add("brief").close()
    sh(command, "cp data outputs/", "--input data").ok()
    sh(command, "sleep 600", "--cores 2 --detach").ok()
    waiting = sh(command, "wc -c < data", "--input data --detach").ok().out.strip()
    assert "brief" not in command("worker status").ok().out
    assert re.search(r"brief +gone", command("worker status --all").ok().out)
    assert "Removed 0 jobs" in command("gc --older-than 1d").ok().out
    assert "Would remove 1 job" in command("gc --older-than 0 --dry-run").ok().out
    assert json.loads(command("gc --older-than 0 --json").ok().out)["jobs"] == [1]
    assert (len(list(Path("home/jobs/files").iterdir())), read("home/cache")) == (1, {})
    assert "brief" not in command("worker status --all").ok().out
    command("job cancel 2").ok()
    assert command(f"job logs {waiting} -f").ok().out.strip() == "5000"


def test_with_no_queue_a_worker_of_its_own_comes_and_goes(command):
    job = sh(command, "echo hi; touch outputs/x", "--detach").ok().out.strip()
    assert command(f"job logs {job} --follow").ok().out == "hi\n"
    until(lambda: not contact.noted(contact.HERE))
    assert json.loads(command(f"job fetch {job} --json").ok().out) == ["outputs/x"]
    assert contact.noted(contact.HERE) in (None, contact.find("local"))
    sh(command, "true", "-n 2").fails(2, "Only 1 worker", "No queue is running")
    until(lambda: not contact.noted(contact.HERE))
    Path("home/jobs/queue.sqlite").write_text("damaged " * 100)
    command("job list").fails(2, "queue.sqlite", "move it away")


def test_a_job_that_reaches_a_private_queue_as_it_ends_gets_another(jobs):
    with Server("local", "orange kettle", None) as ending:
        with contextlib.closing(Client()) as early:
            early.ask("check", spec=(spec := asdict(Spec(name="true", command=["true"]))))
            assert not ending.end_if_idle()
        until(ending.end_if_idle)
        with contextlib.closing(Client()) as late:
            ending.working.close()  # Its worker has left, and its port is still open.
            threading.Timer(0.5, ending.close).start()
            late.ask("check", spec=spec)
            assert contact.noted(contact.HERE).port != ending.contact.port
    until(lambda: not contact.noted(contact.HERE))


def test_a_fingerprint_pins_the_queue_and_cannot_be_borrowed(queue):
    address, fingerprint = str(queue.contact), identity.own_fingerprint()
    mlxcluster.connect(address, fingerprint=fingerprint.upper())
    with pytest.raises(InputError, match=f"has the fingerprint {fingerprint}, and not 0000"):
        mlxcluster.connect(address, fingerprint="0" * 32)
    first, second = queue.contact.call(), queue.contact.call()
    assert identity.proven(first, identity.proof(first)) == fingerprint
    assert identity.proven(second, identity.proof(first)) is None
    first.close()
    second.close()


def test_the_dashboard_shows_the_queue(queue, command):
    with publishing(queue, "id", "mlxcluster join lab") as publish:
        sh(command, "exit 4", f"--name {shlex.quote('a long name ' * 12)}").fails(4)
        sh(command, "sleep 600", "--detach --name nap").ok()
        publish()
        plain = command("dashboard lab").ok().out
        [(_, snapshot)] = registry.live_runs()
    assert re.search(
        r"(?s)join lab.*head +online +1 of 2.*running +nap.*failed \(4\) +a long", plain
    )
    lines = pages.draw(snapshot, pages.Place(), 80, 24, quiet_s=0, owns_run=True)
    screen = ["".join(text for text, _ in line) for line in lines]
    assert {len(line) for line in screen} == {79}
    assert re.search(r"a long name.*… +head", "\n".join(screen))


def test_detect_names_a_framework_that_does_not_import(command, monkeypatch):
    write({"site/torch/__init__.py": "raise OSError('libcuda.so is missing')"})
    write({"site/mlx/__init__.py": "import os; os._exit(6)"})
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    monkeypatch.syspath_prepend("site")
    found = json.loads(command("resources detect --json").ok().out)
    assert found["frameworks"] == {"numpy": sys.modules["numpy"].__version__}
    assert found["broken"]["torch"] == "OSError: libcuda.so is missing"
    assert "code 6" in found["broken"]["mlx"]
    assert found["memory_bytes"] == psutil.virtual_memory().total
    assert not resources.Resources(**found).has("gpu")
