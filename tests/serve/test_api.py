"""The routes, through the real `openai` client and plain HTTP."""

import json
import math
import os
import socket
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.support import ROOT, needs_posix
from tests.support.jobs import until
from tests.support.language_models import with_transformers
from tests.support.runs import read, write_rows
from tests.support.serving import ENDLESS, events_of, serving

HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"text": "Go on", "logit_bias": ENDLESS, "max_tokens": 450}


@pytest.fixture(scope="module")
def shared(tiny):
    with serving(tiny("llama"), max_batch=2, max_queue=200, max_body_bytes=50_000) as client:
        yield client


@pytest.fixture
def client(shared):
    yield shared
    shared.pause_s = 0
    shared.wait_until_idle()


@pytest.fixture(scope="module")
def tokenizer(tiny):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny("llama"))


def only(tokenizer, text):
    """A bias that leaves the model no other tokens than this text's."""
    return dict.fromkeys(map(str, tokenizer.encode(text)), 100)


def test_a_chat_is_what_transformers_generates(client, tiny, tokenizer):
    inputs = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    tokens = with_transformers(tiny("llama")).generate(**inputs, max_new_tokens=200)[0].tolist()
    length = inputs["input_ids"].shape[1]
    reply = client.chat(HELLO, max_tokens=None, max_completion_tokens=200)
    assert len(tokens) - length < 200 and reply.choices[0].finish_reason == "stop"
    assert reply.choices[0].message.content == tokenizer.decode(tokens[length:-1], True)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (length, len(tokens))


def test_a_stream_adds_up_to_the_whole_reply(client):
    options = {"temperature": 1, "seed": 5, "n": 2, "logit_bias": ENDLESS, "max_tokens": 40}
    whole = client.chat(HELLO, **options)
    *chunks, last = client.chat(
        HELLO, stream=True, stream_options={"include_usage": True}, **options
    )
    for choice in whole.choices:
        parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * 39 + ["length"]
        assert parts[0].delta.role == "assistant"
    assert whole.choices[0].message != whole.choices[1].message
    assert last.choices == [] and last.usage.completion_tokens == 80


def test_a_seed_fixes_a_reply_whatever_else_is_running(client):
    def ask(seed):
        options = {"temperature": 1, "top_p": 0.9, "logit_bias": ENDLESS}
        return client.complete("Once", seed=seed, **options).choices[0].text

    with ThreadPoolExecutor(5) as pool:
        texts = list(pool.map(ask, [1, 2, 1, None, None]))
    assert ask(1) == texts[0] == texts[2] and len(set(texts)) == 4


def test_logprobs_and_top_k_follow_the_models_distribution(client, tiny, tokenizer):
    import torch

    logits = with_transformers(tiny("llama"))(torch.tensor([tokenizer.encode("Hi")])).logits[0, -1]
    best = (
        logits.detach().index_fill(0, torch.tensor(list(map(int, ENDLESS))), -1e9).topk(3).indices
    )
    options = {"temperature": 0.5, "seed": 0, "n": 128, "logit_bias": ENDLESS, "logprobs": 0}
    reply = client.complete("Hi", max_tokens=1, extra_body={"top_k": 3}, **options)
    counts = Counter(round(choice.logprobs.token_logprobs[0], 3) for choice in reply.choices)
    logprobs, shares = logits.log_softmax(-1)[best], (logits[best] / 0.5).softmax(-1)
    assert sorted(counts, reverse=True) == pytest.approx(logprobs.tolist(), abs=1e-3)
    for logprob, share in zip(sorted(counts, reverse=True), shares.tolist(), strict=True):
        assert abs(counts[logprob] - 128 * share) < 4 * math.sqrt(128 * share * (1 - share))

    inputs = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    top = with_transformers(tiny("llama"))(**inputs).logits[0, -1].log_softmax(-1).topk(20)
    reply = client.chat(HELLO, logprobs=True, top_logprobs=20, logit_bias=ENDLESS)
    entries = reply.choices[0].logprobs.content
    assert [t.logprob for t in entries[0].top_logprobs] == pytest.approx(
        top.values.tolist(), abs=1e-4
    )
    spelled = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
    assert spelled == reply.choices[0].message.content


def test_penalties_keep_a_token_from_returning(client, tokenizer):
    def text(**options):
        return client.complete("x", logit_bias=only(tokenizer, "abcd"), **options).choices[0].text

    assert len(set(text(frequency_penalty=2, presence_penalty=2))) == 4 > len(set(text()))


def test_a_stop_string_ends_the_reply_and_never_shows(client, tokenizer):
    options = {"temperature": 2, "seed": 3, "max_tokens": 60, "logit_bias": only(tokenizer, "abc")}
    text = client.complete("x", **options).choices[0].text
    stop = text[20:26]
    chunks = list(client.complete("x", stop=["zzz", stop], stream=True, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert (
        client.complete("x", stop=stop, **options).usage.completion_tokens == text.index(stop) + 6
    )


def test_the_routes_of_smolcluster(client):
    body = {"text": "Hello", "max_tokens": 30, "decoding_strategy": "greedy", "temperature": 2}
    *tokens, last = client.events("/chat", body | {"logit_bias": ENDLESS})
    text = client.chat(HELLO, max_tokens=30, logit_bias=ENDLESS).choices[0].message.content
    assert "".join(event["token"] for event in tokens) == last["full_text"] == text
    assert [event["done"] for event in [*tokens, last]] == [False] * len(tokens) + [True]
    assert last["num_tokens"] == 30 and last["tokens_per_second"] > 0
    assert 0 < last["time_to_first_token_ms"] < last["total_time_ms"]

    body = {"messages": HELLO, "max_tokens": 30, "decoding_strategy": "top_k", "top_k": 1}
    status, answer = client.call("/query", body | {"logit_bias": ENDLESS})
    assert (status, answer["generated_text"], answer["success"]) == (200, text, True)
    assert client.call("/chat", {}) == (400, {"error": "Send text or messages.", "done": True})
    status, answer = client.call("/query", {"text": "x", "decoding_strategy": "beam"})
    assert (status, answer["success"]) == (400, False) and "greedy" in answer["error"]
    assert client.get("/config")["nodes"][0]["layers"] == [0, 1]


def test_a_session_remembers_until_the_context_is_full(client):
    def say(text, **more):
        body = {"text": text, "temperature": 0, "max_tokens": 20, "logit_bias": ENDLESS, **more}
        return client.call("/query", body)[1]

    first = say("Hello", session_id="a")["generated_text"]
    history = [*HELLO, {"role": "assistant", "content": first}]
    second = say("More", session_id="a")["generated_text"]
    assert (
        second == say("More", messages=history)["generated_text"] != say("More")["generated_text"]
    )
    answers = [say("word " * 20, session_id="a") for _ in range(4)]
    assert "The context holds 512 tokens" in answers[-1]["error"]
    assert say("word " * 20, session_id="b")["success"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not JSON"),
        (b"[" * 20_000, 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b" " * 50_001, 413, "50000 bytes"),
        ([b" " * 30_000] * 2, 413, "50000 bytes"),  # In chunks, with no length.
        ({"messages": []}, 400, "messages: "),
        ({"messages": [{"role": "robot", "content": ""}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "type text"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, 400, "surrogate"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, 400, "context holds 512"),
        ({"messages": [{"role": "user", "content": "a" * 40_000}]}, 400, "characters"),
        ({"messages": HELLO, "max_tokens": 500}, 400, "up to 500 more"),
        ({"messages": HELLO, "max_tokens": 0}, 400, "max_tokens"),
        ({"messages": HELLO, "temperature": math.nan}, 400, "temperature"),
        ({"messages": HELLO, "logprobs": True, "top_logprobs": 21}, 400, "top_logprobs"),
        ({"messages": HELLO, "logit_bias": {"300": 1}}, 400, "0 to 299"),
        ({"messages": HELLO, "logit_bias": dict.fromkeys(range(1025), 0)}, 400, "most 1024"),
        ({"messages": HELLO, "tools": [{"function": {"name": "f"}}]}, 400, "no tool calls"),
        ({"messages": [HELLO[0] | {"tool_calls": [{}]}]}, 400, "tool_calls.0.function"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [5, -1]}, 400, "0 to 299"),
        ({"prompt": ["a", "b"], "n": 128}, 400, "256 completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_in_openais_shape(client, body, status, words):
    path = "completions" if isinstance(body, dict) and "prompt" in body else "chat/completions"
    found, answer = client.call(f"/v1/{path}", body)
    assert found == status and words in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_bodies_as_clients_really_send_them(client):
    plain = client.chat(HELLO).choices[0].message.content
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    body = {"messages": [{"role": "user", "content": parts, "name": "me"}], "temperature": 1e-30}
    body |= {"max_tokens": 12, "stop": None, "tools": [], "user": "me", "top_k": -1}
    for encoding in ("utf-8-sig", "utf-16"):
        answer = client.call("/v1/chat/completions", json.dumps(body).encode(encoding))[1]
        assert answer["choices"][0]["message"]["content"] == plain
    with pytest.raises(openai.NotFoundError):
        client.openai.models.retrieve("other")
    assert client.call("/v1/embeddings", {})[0] == 404


def test_a_full_queue_refuses_and_clients_that_leave_free_it(tiny):
    with serving(tiny("llama"), max_batch=1, max_queue=1) as client:
        client.pause_s = 0.05  # A reply would take 45 s.
        streaming = client.open("/chat", LONG)
        next(events_of(streaming))
        raw = json.dumps(LONG).encode()
        waiting = socket.create_connection(("127.0.0.1", client.port))
        head = f"POST /query HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(raw)}\r\n\r\n"
        waiting.sendall(head.encode() + raw)
        until(lambda: client.get("/health")["queued"] == 1)
        with pytest.raises(openai.RateLimitError) as refused:
            client.chat(HELLO)
        assert refused.value.response.headers["retry-after"] == "1"
        waiting.close()
        streaming.close()
        client.wait_until_idle()
        assert client.chat(HELLO, max_tokens=1, timeout=10).usage.completion_tokens == 1


def test_with_no_key_one_that_is_made_up_still_keeps_a_cache_to_itself(client):
    def cached_tokens(key):
        body = {"prompt": "A private matter", "max_tokens": 1}
        usage = client.call("/v1/completions", body, Authorization=f"Bearer {key}")[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(key) > 0 for key in "aba"] == [False, False, True]


def test_with_no_key_other_sites_are_kept_out(client):
    assert client.call("/query", {"text": "x"}, Origin="http://site.example")[0] == 403
    assert client.call("/config", Host=f"site.example:{client.port}")[0] == 403
    assert client.call("/config", Host="[::1]:80", Origin="http://[::1]:80")[0] == 200


def test_a_key_guards_all_but_the_health_check(tiny):
    origin = "http://localhost:5050"
    with serving(tiny("gpt2"), api_key=("sesame",), allow_origin=(origin,)) as client:
        assert client.chat(HELLO).choices
        with pytest.raises(openai.AuthenticationError):
            client.openai.with_options(api_key="sesam").models.list()
        for path, body in (
            ("/config", None),
            ("/chat", {}),
            ("/query", {}),
            ("/v1/completions", {}),
        ):
            assert client.call(path, body, Authorization="Bearer \xe9")[0] == 401
        with client.open("/health", Origin=origin) as response:
            assert (response.status, response.headers["access-control-allow-origin"]) == (
                200,
                origin,
            )


@pytest.mark.parametrize(
    ("family", "flags", "words"),
    [
        ("llama", "--host 192.0.2.1", "needs a key"),
        ("llama", "--port {taken}", "Pass another --port"),
        ("llama", "--context 513", "at most 512"),
        ("llama", "--memory 0.0001", "does not fit"),
        ("llama", "--memory 1 --memory 1", "once for each rank"),
        ("llama", "--allow-origin *", "must look like"),
    ],
)
def test_a_server_that_cannot_start_says_why(cli, tiny, client, family, flags, words):
    flags = flags.format(taken=client.port)
    cli.command(f"serve {tiny(family)} --backend torch --port 0 {flags}").fails(2, words)


@needs_posix
@pytest.mark.parametrize("script", ["launch_inference.sh", "launch_api.sh"])
def test_a_launch_script_passes_its_algorithm_on(jobs, script):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [ROOT / "scripts/inference" / script, "--port", 0, "--algorithm", "ring"]
    jobs.start(command, PATH=path).finish().fails(2, "--parallel", "ring")


def test_the_fleet_can_judge(cli, tiny, tmp_path):
    """With a model that is built to answer "4", three times as likely as "3", and stop."""
    import torch
    from transformers import AutoTokenizer

    model, tokenizer = (
        with_transformers(tiny("llama")),
        AutoTokenizer.from_pretrained(tiny("llama")),
    )
    [three], [four], [newline] = map(tokenizer.encode, "34\n")
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight[newline, 0] = model.model.embed_tokens.weight[four, 1] = 1
        model.lm_head.weight[four, 0] = model.lm_head.weight[tokenizer.eos_token_id, 1] = 10
        model.lm_head.weight[three, 0] = 10 - math.log(3) / 32**0.5
    model.config.max_position_embeddings = 4096
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "judge")
    write_rows("given.jsonl", [{"prompt": "A document", "generated": "A summary"}])
    with serving(tmp_path / "judge", "torch,torch") as client:
        flags = f"--summaries given.jsonl --judge-base-url {client.url}/v1 --out out"
        cli.command(f"eval summarization {flags}").ok()
    scores = read("out/rollouts.json")[0]["geval_scores"]
    assert list(scores.values()) == pytest.approx([(3.75 - 1) / 4] * 4, abs=1e-3)
