"""Which variables a job has, and where their values end up."""

import json
import os
import re
import stat
import sys
from pathlib import Path

import pytest

import mlxcluster
from mlxcluster.jobs.queue.server import Server
from tests.support import ROOT, needs_mlx, needs_posix
from tests.support.disks import write
from tests.support.jobs import until
from tests.support.leaks import files_holding
from tests.support.machines import machine

pytestmark = needs_posix

SECRET = "hunter2-6c1f"
KEPT_BACK = {
    **dict.fromkeys(["OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "MY_OWN", "SSH_AUTH_SOCK"], SECRET),
    **dict.fromkeys(["HF_TOKEN", "WANDB_API_KEY", "MLXCLUSTER_API_KEY"], SECRET),
    **dict.fromkeys(["TF_VAR_database", "UV_INDEX_PASS"], SECRET),
    "HTTPS_PROXY": f"me:{SECRET}@127.0.0.1:1",
    "PIP_INDEX_URL": f"https://me:{SECRET}@127.0.0.1/simple",
}
SAFE = {"HF_HOME": "/models", "TOKENIZERS_PARALLELISM": "false", "WANDB_MODE": "offline"}
SAFE |= {"TF_CPP_MIN_LOG_LEVEL": "2", "NO_PROXY": "127.0.0.1", "CPATH": "/opt/python@3.12"}
SHOW = "python -c 'import json, os; print(json.dumps(dict(os.environ)))'"


@mlxcluster.remote
def environment():
    return dict(os.environ)


@mlxcluster.remote(env={"LITERAL": "typed-" + "6c1f", "MY_OWN": None})
def with_variables():
    return [os.environ["LITERAL"], os.environ["MY_OWN"]]


@pytest.fixture
def with_keys(monkeypatch):
    for name, value in (KEPT_BACK | SAFE).items():
        monkeypatch.setenv(name, value)


def test_a_job_and_a_call_have_the_workers_safe_variables_only(queue, command, with_keys):
    for found in (json.loads(command(f"submit -- {SHOW}").ok().out), environment.submit().result()):
        assert SECRET not in json.dumps(found)
        assert found.items() >= (SAFE | {"HOME": os.environ["HOME"]}).items()


def test_a_worker_shares_what_its_owner_names(queue, with_keys, monkeypatch):
    monkeypatch.setenv("MLXCLUSTER_SHARE_ENV", "HF_TOKEN, AWS_*")
    found = environment.submit().result()
    assert found.keys() & KEPT_BACK.keys() == {"HF_TOKEN", "AWS_SECRET_ACCESS_KEY"}


def test_env_passes_variables_on_to_that_job_alone(queue, command, with_keys):
    flags = "--env HF_TOKEN --env 'ODD=a=b $c é' --env HF_HOME="
    found = json.loads(command(f"submit {flags} -- {SHOW}").ok().out)
    assert [found[name] for name in ("HF_TOKEN", "ODD", "HF_HOME")] == [SECRET, "a=b $c é", ""]
    # The same function, whose interpreter is still warm.
    assert environment.options(env=["HF_TOKEN"]).submit().result()["HF_TOKEN"] == SECRET
    assert "HF_TOKEN" not in environment.submit().result()


def test_the_values_are_not_in_a_functions_source(queue, with_keys):
    assert with_variables.submit().result() == ["typed-6c1f", SECRET]
    assert files_holding(b"def with_variables", "home/cache")
    assert files_holding(b"typed-", "home/cache") == []


@needs_mlx
def test_a_trainer_passes_variables_on_to_its_ranks(queue, jobs):
    script = (ROOT / "scripts/examples/jobs/trainer_mlx.py").read_text()
    flags = 'target="cluster", env={"GIVEN": None, "TYPED": 3}'
    show = 'import os; print("It has", *map(os.environ.get, ("GIVEN", "TYPED", "OTHER")))'
    write({"code/fit.py": f"{show}\n{script.replace('num_nodes=flags.nodes', flags)}"})
    result = jobs.start([sys.executable, "code/fit.py"], GIVEN="a", OTHER="b").finish().ok()
    assert re.findall("It has (.*)", result.out) == ["a None b", "a 3 None"]


def test_secrets_outlast_a_restart_of_the_queue_but_not_their_job(command, with_keys):
    url = f"https://me:{SECRET}@127.0.0.1/x"
    script = f"echo $HF_TOKEN $0 > {Path('seen').resolve()}"
    with Server("lab", "orange kettle", machine("head")):
        command("submit --detach --cores 2 -- sleep 600").ok()
        command("submit --detach --env HF_TOKEN -- sh -c", script, url).ok()
        shown = command("job status 2 --json").ok().out + command("job list").ok().out
        assert "me:***@127.0.0.1" in shown
        assert SECRET not in shown
        [private] = files_holding(SECRET.encode(), "home")
        assert stat.S_IMODE(private.stat().st_mode) == 0o600
        command("submit --detach --env HF_TOKEN -- true").ok()
        command("job cancel 3").ok()
        assert files_holding(SECRET.encode(), "home") == [private]
    with Server("lab", "orange kettle", machine("head")):
        command("job logs 2 --follow").ok()
        assert Path("seen").read_text().split() == [SECRET, url]
        until(lambda: not files_holding(SECRET.encode(), "home"), timeout_s=5)


@pytest.mark.parametrize(
    ("entry", "phrase"),
    [("UNSET", "UNSET is not set here"), (SECRET, "NAME=VALUE"), ("RANK=3", "cannot set RANK")],
)
def test_mistakes_are_explained(command, entry, phrase):
    assert SECRET not in command(f"submit --env {entry} -- true").fails(2, phrase).err
