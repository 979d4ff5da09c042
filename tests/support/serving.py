"""A server whose ranks are threads of this process, and clients for it."""

import contextlib
import functools
import http.client
import io
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from rich.console import Console

from mlxcluster import cancel
from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.cluster.launch.rank_env import BY_HAND, RankEnv
from mlxcluster.cluster.placement import Placement
from mlxcluster.lm import Tokenizer, find_model
from mlxcluster.serve.node import ServingRank
from mlxcluster.serve.settings import ServeSettings
from mlxcluster.tui.progress import Progress
from tests.support import tiny_models
from tests.support.backends import backend_named
from tests.support.jobs import free_port, until
from tests.support.ranks import on_ranks

# Bans every end token of a tiny model, so that a reply runs to its limit.
ENDLESS = {str(token): -100 for token in (tiny_models.END, *tiny_models.MORE_ENDS)}


class Client:
    def __init__(self, port, key="none"):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=60
        )

    def open(self, path, body=None, source=None, **headers):
        """The response, still unread. To close it is to hang up."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, 60, source and (source, 0))
        raw = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Connection": "close", **headers}
        connection.request("GET" if body is None else "POST", path, raw, headers)
        return connection.getresponse()

    def call(self, path, body=None, **headers):
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)

    def get(self, path):
        return self.call(path)[1]

    def events(self, path, body):
        with self.open(path, body) as response:
            return list(events_of(response))

    def complete(self, prompt, **options):
        options = {"model": "any", "temperature": 0, "max_tokens": 12, **options}
        return self.openai.completions.create(prompt=prompt, **options)

    def chat(self, messages, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        options = {"model": "any", "temperature": 0, "max_tokens": 12, **options}
        return self.openai.chat.completions.create(messages=messages, **options)

    def is_up(self):
        try:
            return self.call("/health")[0] == 200
        except OSError:
            return False

    def wait_until_idle(self):
        until(lambda: self.get("/health")["running"] == 0, 10)


def events_of(response):
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def greedy_reply(reference, prompt, count):
    """With no cache: the greedy tokens that end nothing, and their log-probabilities."""
    import torch

    tokens, logprobs = list(prompt), []
    with torch.no_grad():
        for _ in range(count):
            logits = reference(torch.tensor([tokens])).logits[0, -1]
            allowed = logits.index_fill(0, torch.tensor(list(map(int, ENDLESS))), -torch.inf)
            tokens.append(int(allowed.argmax()))
            logprobs.append(float(logits.log_softmax(-1)[tokens[-1]]))
    return tokens[len(prompt) :], logprobs


def check_replies(client, folder, cases, concurrent, **options):
    def ask(case):
        (prompt, (tokens, logprobs)) = case
        reply = client.complete(
            prompt, max_tokens=len(tokens), logprobs=0, logit_bias=ENDLESS, **options
        )
        return reply.choices[0].logprobs, tokens, logprobs

    spell = Tokenizer(find_model(str(folder))).token_bytes
    with ThreadPoolExecutor(len(cases) if concurrent else 1) as pool:
        for ours, tokens, logprobs in pool.map(ask, cases):
            assert ours.tokens == [spell(t).decode(errors="backslashreplace") for t in tokens]
            assert ours.token_logprobs == pytest.approx(logprobs, abs=2e-4)


class _Stopped(BaseException):
    pass


@contextlib.contextmanager
def serving(model, fleet="torch", **settings):
    """A `Client`. Its `pause_s` slows every layer down, the ranks in its `doomed` fail at their
    next layer, and `errors` says how each rank has ended."""
    stop = threading.Event()
    settings = ServeSettings(model=str(model), port=free_port(), **{"dtype": "fp32", **settings})
    client = Client(settings.port, [*settings.api_key, "none"][0])
    client.pause_s, client.doomed, client.errors = 0, set(), {}
    devices = [backend_named(name) for name in fleet.split(",")]
    backends = [xp.name for xp in devices]

    def work(node, fleet, rank):
        def between_layers():
            if client.pause_s:
                time.sleep(client.pause_s)
            if stop.is_set():
                raise _Stopped
            if rank in client.doomed:
                raise MemoryError("out of memory")
            fleet.group.check()

        with cancel.by(between_layers):
            node.serve(fleet)

    def rank(group):
        rank_env = RankEnv(launcher=BY_HAND, rank=group.rank, size=group.size, one_host=True)
        display, placement = Progress(Console(file=io.StringIO())), Placement(group.backend, "cpu")
        try:
            with (
                ServingRank(settings, devices[group.rank], rank_env, display) as node,
                Fleet(group, rank_env, settings, placement, is_anchor=bool(node.server)) as fleet,
            ):
                fleet.run_elastic(lambda _: work(node, fleet, group.rank))
        except Exception as error:
            if not stop.is_set():
                client.errors[group.rank] = error
            raise

    _import_once(find_model(str(model)).folder)
    with ThreadPoolExecutor(1) as pool, client.openai:
        ranks = pool.submit(on_ranks, len(backends), rank, backends=backends, raises=True)
        try:
            until(lambda: client.errors or client.is_up())
            assert not client.errors
            yield client
        finally:
            stop.set()
            ranks.result(60)
        assert client.doomed or not client.errors


@functools.cache
def _import_once(model):
    """transformers imports lazily, which threads must not do side by side."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(model)
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], transformers.AutoTokenizer
