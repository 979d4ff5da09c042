"""What becomes of the server and its requests when the fleet changes."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from mlxcluster.cluster.launch.spec import VARIABLE
from mlxcluster.cluster.telemetry import registry
from mlxcluster.lm import find_model
from mlxcluster.lm.sizes import measure
from tests.support import LIGHT_BACKEND, needs_posix, tiny_models
from tests.support.jobs import until
from tests.support.serving import ENDLESS, Client, events_of, serving

LONG = {"text": "Go on", "logit_bias": ENDLESS, "max_tokens": 450}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny_models.build("llama", tmp_path_factory.mktemp("deep"), num_hidden_layers=6)


def layers(client):
    return [node["layers"] for node in client.get("/config")["nodes"]]


def text(client, **options):
    return client.complete("Once", logit_bias=ENDLESS, **options).choices[0].text


def test_a_split_model_is_split_anew_down_to_the_last_rank(deep):
    with serving(deep, "torch,torch,torch") as client:
        before, client.pause_s = text(client), 0.01
        stream = client.complete("x", stream=True, max_tokens=450, logit_bias=ENDLESS)
        next(stream)
        client.doomed |= {1, 2}  # So there is no majority.
        with pytest.raises(openai.APIError, match=r"A node was lost .* rank [12] "):
            list(stream)
        client.pause_s = 0
        until(lambda: layers(client) == [[0, 5]])
        assert text(client) == before


def test_a_lost_replica_fails_only_its_own_requests(deep):
    options = {"max_tokens": 40, "temperature": 1, "seed": 7}
    with serving(deep, "torch,torch", parallel="dp") as client, ThreadPoolExecutor(1) as pool:
        whole, client.pause_s = text(client, **options), 0.1
        spared = pool.submit(lambda: text(client, **options))
        until(lambda: client.get("/health")["running"])
        with client.open("/chat", LONG) as response:
            next(events := events_of(response))
            client.doomed.add(1)
            *_, last = events
        client.pause_s = 0
        assert last["done"] and "rank 1 " in last["error"] and "out of memory" in last["error"]
        assert spared.result() == whole and layers(client) == [[0, 5]]


def test_the_server_ends_when_the_model_no_longer_fits(deep):
    sizes = measure(find_model(str(deep)), "float32")
    most = 0.8 * (sizes.weight_bytes + 512 * sum(unit.token_bytes for unit in sizes.units))
    with serving(deep, "torch,torch", memory=(f"{most:.0f}B",), cache_tokens=512) as client:
        client.doomed.add(1)
        until(lambda: 0 in client.errors)
    assert re.search("A node was lost.* does not fit", str(client.errors[0]))
    assert client.errors[0].exit_code == 1


def test_the_others_end_with_the_rank_that_holds_the_port(deep):
    with serving(deep, "torch,torch,torch") as client:
        client.doomed.add(0)
        until(lambda: len(client.errors) == 3)
    assert all("out of memory" in str(error) for error in client.errors.values())


@needs_posix
def test_the_command_outlasts_a_frozen_and_a_killed_rank_and_stops_when_asked(jobs, deep):
    flags = f"--local 2 --backend {LIGHT_BACKEND} --port 0 --timeout 3"
    job = jobs.mlxcluster(f"serve {deep} {flags}").wait_for("/v1")
    client = Client(int(re.search(r":(\d+)/v1", job.output()[0])[1]))
    specs = {p: json.loads(p.environ()[VARIABLE]) for p in job.process.children()}
    [second] = [process for process, spec in specs.items() if spec["rank"] == 1]
    before, split = text(client), layers(client)
    assert len(split) == 2

    second.send_signal(signal.SIGSTOP)
    with pytest.raises(openai.InternalServerError, match=r"rank 1 .* sent nothing"):
        text(client)
    assert text(client) == before and layers(client) == [[0, 5]]
    second.send_signal(signal.SIGCONT)
    until(lambda: layers(client) == split)
    assert text(client) == before

    second.kill()
    until(lambda: layers(client) == [[0, 5]])
    assert text(client) == before

    [run] = registry.entries()
    until(lambda: any(run.read()["curves"]["all_tokens_per_s"]["values"]))
    until(lambda: [row["status"] for row in run.read()["nodes"]] == ["serving", "lost"])
    run.request_stop()
    assert "Traceback" not in job.finish().ok().err
    assert not any(process.is_running() for process in specs)
