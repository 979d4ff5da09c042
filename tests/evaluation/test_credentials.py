"""Which server is sent which key, and where a password never is."""

import base64
import contextlib
import json
import shutil
from pathlib import Path

import psutil
import pytest

from evaluation.judges.endpoint import Endpoint
from evaluation.judges.settings import JudgeSettings
from mlxcluster.cli.inputs import pack
from mlxcluster.cluster.shipping.redact import redact_files
from mlxcluster.passwords import VARIABLE, masked, masked_url
from tests.support import LIGHT_BACKEND
from tests.support.jobs import TOKEN, finish, free_port
from tests.support.judge_server import error
from tests.support.leaks import files_holding
from tests.support.runs import read, steps, write_rows

OPENAI, OWN, PASSWORD = "sk-openai-6c1f", "own-key-6c1f", "hunter2-6c1f"
BASIC = f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
ONE_STEP = "--steps 1 --prompts-per-step 1 --group-size 2 --val-examples 0 --backend torch"


@pytest.fixture(autouse=True)
def keys(no_real_judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", OPENAI)
    monkeypatch.setenv("OWN_KEY", OWN)
    monkeypatch.setenv("JUDGE_PASSWORD", PASSWORD)


@pytest.fixture
def judge(cli):
    write_rows("given.jsonl", [{"prompt": "A document", "generated": "A summary"}])
    return lambda flags: cli.command(f"eval summarization --summaries given.jsonl --out e {flags}")


def logging_in(url, login=f"me:{PASSWORD}"):
    return url.replace("://", f"://{login}@")


def authorizations(server):
    """Since the last time."""
    found = {headers["Authorization"] for headers in server.headers}
    server.headers.clear()
    return found


def test_another_service_gets_nothing_of_openais(judge, server, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, OPENAI)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Key: {OPENAI}\nauthorization: {OPENAI}")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/elsewhere")
    judge(f"--judge-base-url {server.url}").ok()
    assert OPENAI not in "".join(map(str, server.headers))
    assert authorizations(server) == {"Bearer none"}


@pytest.mark.parametrize(
    ("flags", "default", "expected"),
    [
        ("", "{url}", f"Bearer {OPENAI}"),
        ("--judge-base-url {url}/", "{url}", f"Bearer {OPENAI}"),
        ("--judge-base-url {url} --judge-api-key-env OWN_KEY", "", f"Bearer {OWN}"),
        ("--judge-api-key-env OWN_KEY", "{url}", f"Bearer {OWN}"),
        ("--judge-base-url {login}", "", BASIC),
        ("", "{login}", BASIC),
    ],
)
def test_each_server_gets_its_own_credential_and_no_error_repeats_it(
    judge, server, monkeypatch, flags, default, expected
):
    urls = {"url": server.url, "login": logging_in(server.url)}
    monkeypatch.setenv("OPENAI_BASE_URL", default.format(**urls))
    quote = f"{expected} is wrong" + f", as is {PASSWORD}" * (expected == BASIC)
    server.script(error(400, quote), error(401, quote))
    result = judge(flags.format(**urls) + " --eval-max-concurrent 1").fails(1, "*** is wrong")
    assert authorizations(server) == {expected}
    assert files_holding(b"*** is wrong", "e")
    for secret in ("6c1f", BASIC[6:]):
        assert secret not in result.out + result.err
        assert files_holding(secret.encode(), ".") == []


@pytest.mark.parametrize(
    ("url", "gets_it"),
    [
        (None, True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com:x@example/v1", False),
    ],
)
def test_openais_key_is_for_openai_over_https(url, gets_it):
    assert (Endpoint.of(url, None).secret == OPENAI) == gets_it


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (f"--judge-base-url me:{PASSWORD}@127.0.0.1:1/v1", "must start with http"),
        (f"--judge-base-url http://me:1/{PASSWORD}@127.0.0.1:1/v1", "%2F"),
        (f"--judge-base-url http://me:{PASSWORD}@127.0.0.1:1 --judge-api-key-env OWN_KEY", "both"),
        ("--judge-base-url http://127.0.0.1:1 --judge-api-key-env UNSET", "UNSET, which is not"),
        (f"--judge-base-url http://127.0.0.1:1 --judge-api-key-env {OWN}", "not the key itself"),
    ],
)
def test_mistakes_are_explained_without_the_secret(judge, flags, phrase):
    assert "6c1f" not in judge(flags).fails(2, phrase).err


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://me:p@s/s#?@host:80/v1", "http://me:***@host:80/v1"),
        ("https://token@[::1]/v1", "https://***@[::1]/v1"),
        ("https://token:@host", "https://***@host"),
        ("https://host/v1?api-key=abc&version=2", "https://host/v1?api-key=***&version=2"),
        ("http://host:8080/v1", "http://host:8080/v1"),
    ],
)
def test_masking(url, expected):
    assert masked_url(url) == expected
    others = "ssh://git@host https://host:443/a@v1 reward.py:f@1-20"
    assert masked(f"--url={url} {others}") == f"--url={expected} {others}"


def test_a_run_stores_no_password_and_goes_on_once_it_is_given_again(cli, server):
    url = logging_in(server.url)
    results = [cli.train(f"--reward geval --judge-base-url {url} {ONE_STEP}").ok()]
    stored = read("run/latest/manifest.json")["settings"]["judge_base_url"]
    assert stored == logging_in(server.url, "me:***")

    evaluate = "eval reward --checkpoint-dir run --num-examples 1 --backend torch --out e"
    for line in ("train -r run --steps 2", evaluate):
        cli.command(line).fails(2, stored, "--judge-base-url", "--judge-api-key-env")
    results += [
        cli.command(f"{evaluate} --judge-base-url {url}").ok(),
        cli.resume(f"run --steps 2 --judge-base-url {url}").ok(),
        cli.resume("run --steps 3 --judge-api-key-env JUDGE_PASSWORD").ok(),
        cli.resume("run --steps 4").ok(),
    ]
    assert (len(steps("run")), authorizations(server)) == (4, {BASIC})
    assert files_holding(PASSWORD.encode(), ".") == []
    assert all(PASSWORD not in result.out + result.err for result in results)

    cli.resume(f"run --steps 5 --judge-base-url {server.url}/other").ok()
    assert authorizations(server) == {"Bearer none"}

    # As release 0.1 stored it.
    manifest = read("run/latest/manifest.json")
    del manifest["settings"]["judge_api_key_env"]
    manifest["settings"]["judge_base_url"] = url
    Path("run/latest/manifest.json").write_text(json.dumps(manifest))
    cli.resume("run --steps 6 --keep-checkpoints 1").ok()
    assert authorizations(server) == {BASIC}
    assert files_holding(PASSWORD.encode(), ".") == []


def test_a_joined_node_evaluates_a_first_release_checkpoint_without_its_password(cli, server, jobs):
    cli.train(f"--reward geval --judge-base-url {server.url} {ONE_STEP}").ok()
    manifest = read("run/latest/manifest.json")
    manifest["settings"]["judge_base_url"] = logging_in(server.url)
    Path("run/latest/manifest.json").write_text(json.dumps(manifest))
    authorizations(server)
    bundle = pack({"checkpoint_dir": "run"})
    redact_files(bundle, Path())
    for place, file in bundle.files.items():
        Path("sent", place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path("sent", place))
    assert files_holding(PASSWORD.encode(), "sent") == []

    copies = json.dumps({typed: f"sent/{place}" for typed, place in bundle.copies.items()})
    line = f"eval reward --checkpoint-dir run --num-examples 1 --backend {LIGHT_BACKEND} --out e"
    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "MLXCLUSTER_TOKEN": TOKEN}
    ranks = [
        jobs.mlxcluster(line, RANK=0, WORLD_SIZE=2, **rendezvous),
        jobs.mlxcluster(line, RANK=1, WORLD_SIZE=2, **rendezvous, MLXCLUSTER_COPIES=copies),
    ]
    for result in finish(ranks):
        result.ok()
    assert authorizations(server) == {BASIC}


def test_a_joined_node_has_the_password_in_no_file_and_no_command_line(on, monkeypatch):
    url, stored = (logging_in("http://127.0.0.1:1/v1", x) for x in (f"me:{PASSWORD}", "me:***"))
    Path("given.yaml").write_text(f"judge_base_url: {url}\ncode: orange kettle\n")
    write_rows("given.jsonl", [{"prompt": "A document", "generated": "A summary"}])
    flags = f"--summaries given.jsonl --no-judge --config given.yaml --judge-base-url={url}"
    code = {"MLXCLUSTER_CODE": "orange kettle"}
    first = on(0, f"eval summarization {flags} -n 2 --out e", **code)
    agent, words = on(1, "join", **code).wait_for("Working as rank"), []
    while "eval" not in words and agent.process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for child in agent.process.children():
                words, environment = child.cmdline(), child.environ()
    first.finish().ok()
    agent.finish().ok()
    assert f"--judge-base-url={stored}" in words
    assert files_holding(f"judge_base_url: {stored}".encode(), "home-1/cache")
    for secret in (PASSWORD, "orange kettle"):
        assert files_holding(secret.encode(), ".") == [Path("given.yaml")]

    # Yet its rank has it, as one that asks the judge for a reward must.
    monkeypatch.setenv(VARIABLE, environment[VARIABLE])
    assert JudgeSettings.check({"judge_base_url": stored}) == {"judge_base_url": url}
