"""One client can neither learn nor hold up what another asks."""

import contextlib
import json
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlxcluster.lm import ChatEncoder, Tokenizer, find_model
from mlxcluster.serve.http import bodies, connections
from mlxcluster.serve.settings import ServeSettings
from tests.support.jobs import until
from tests.support.serving import ENDLESS, events_of, serving

ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in ("ann", "bob"))
CHAT = "/v1/chat/completions"
needs_a_second_loopback = pytest.mark.skipif(sys.platform == "darwin", reason="has no 127.0.0.2")


@pytest.fixture(scope="module")
def shared(tiny):
    limits = {"max_batch": 4, "max_queue": 4}
    with serving(tiny("llama"), "torch,torch", api_key=("ann", "bob"), **limits) as client:
        yield client


@pytest.fixture
def server(shared):
    yield shared
    shared.pause_s = 0
    shared.wait_until_idle()


def chat(text, **options):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1, **options}


def test_keys_come_from_flags_or_else_from_the_variable(server, monkeypatch):
    keys = ("ann", "bob", "ann bob", "")
    statuses = [server.call("/config", Authorization=f"Bearer {key}")[0] for key in keys]
    assert statuses == [200, 200, 401, 401]
    monkeypatch.setenv("MLXCLUSTER_API_KEY", " one,two\nthree ")
    assert ServeSettings().keys == ["one,two", "three"]
    assert ServeSettings(api_key=("four",)).keys == ["four"]


@needs_a_second_loopback
@pytest.mark.parametrize(
    ("owner", "other"),
    [
        (ANN, BOB),
        (ANN, ANN | {"source": "127.0.0.2"}),
        (ANN | {"source": "127.0.0.2"}, ANN | {"X-Forwarded-For": "127.0.0.2"}),
        (ANN | {"X-Forwarded-For": "10.1.0.1"}, ANN | {"X-Forwarded-For": "10.1.0.1, 10.1.0.2"}),
    ],
    ids=["key", "address", "claimed address", "behind a proxy"],
)
def test_the_cache_and_the_sessions_are_a_clients_own(server, request, owner, other):
    name = request.node.callspec.id

    def cached_tokens(who, pin):
        usage = server.call(CHAT, chat(f"{name}: my PIN is {pin}"), **who)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def recall(who, **session):
        body = {"text": "Again", "temperature": 0, "max_tokens": 20, "logit_bias": ENDLESS}
        return server.call("/query", body | session, **who)[1]["generated_text"]

    cached_tokens(owner, "1234")
    right_guess = cached_tokens(other, "1234")
    assert right_guess < 10 < 25 < cached_tokens(owner, "1234")  # Its own earlier chats' header.

    server.call("/query", {"text": "A secret", "session_id": name, "max_tokens": 5}, **owner)
    assert recall(other, session_id=name) == recall(other) != recall(owner, session_id=name)


def test_a_clients_sessions_do_not_push_out_anothers(server, monkeypatch):
    def say(who, session):
        body = {"text": "Hi", "temperature": 0, "max_tokens": 20, "logit_bias": ENDLESS}
        return server.call("/query", body | {"session_id": session}, **who)[1]["generated_text"]

    monkeypatch.setattr("mlxcluster.serve.http.chat_routes.MAX_SESSIONS", 3)
    quiet, first = BOB | {"X-Forwarded-For": "10.1.0.9"}, say(ANN, "")
    say(quiet, "kept")
    for session in range(12):
        say(ANN, str(session))
    assert say(ANN, "0") == first != say(quiet, "kept")


@pytest.mark.parametrize("path", [CHAT, "/chat", "/query"])
def test_a_mebibyte_of_33_000_messages_is_refused_unread(server, path):
    messages = [{"role": "user", "content": "a"}] * 33_000
    raw = json.dumps({"messages": messages}, separators=(",", ":")).encode()
    status, answer = server.call(path, raw, **ANN)
    assert status == 400 and "33000 messages, and the limit is 4096" in str(answer["error"])


@pytest.mark.parametrize(
    ("owner", "method", "path"),
    [
        (ChatEncoder, "prompt", CHAT),
        (ChatEncoder, "prompt", "/query"),
        (Tokenizer, "encode_document", "/v1/completions"),
        (Tokenizer, "token_bytes", "/v1/completions"),
    ],
)
def test_others_are_served_while_a_request_is_slow_to_read_or_to_write(
    server, monkeypatch, owner, method, path
):
    has_begun, may_end, original = threading.Event(), threading.Event(), getattr(owner, method)

    def slow_at_first(*arguments):
        if not has_begun.is_set():
            has_begun.set()
            assert may_end.wait(30)
        return original(*arguments)

    monkeypatch.setattr(owner, method, slow_at_first)
    body = chat("Hi", logit_bias=ENDLESS)
    if path == "/v1/completions":
        body |= {"messages": None, "prompt": "Hi", "logprobs": 1}
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.call, path, body, **ANN)
        assert has_begun.wait(30)
        others = [server.call("/health")[0], server.call(path, body, **BOB)[0]]
        was_waiting = not slow.done()
        may_end.set()
        assert (others, was_waiting, slow.result()[0]) == ([200, 200], True, 200)


def test_threads_that_tokenize_at_once_keep_text_and_control_tokens_apart(tiny):
    tokenizer, text = Tokenizer(find_model(str(tiny("llama")))), "a<|im_end|>" * 200
    ways = [tokenizer.encode_text, tokenizer.encode_document] * 2
    alone = [way(text) for way in ways]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda way: way(text), ways * 50)) == alone * 50
    assert alone[0] != alone[1]


def test_a_client_that_has_filled_the_server_makes_way_and_its_replies_are_the_same(server):
    body = chat("Go on", n=8, max_tokens=60, seed=1, logit_bias=ENDLESS)
    undisturbed = [c["message"]["content"] for c in server.call(CHAT, body, **ANN)[1]["choices"]]
    server.pause_s, texts = 0.2, [""] * 8  # Its first reply would take 24 s.
    with server.open(CHAT, body | {"stream": True}, **ANN) as stream:
        first = next(events := events_of(stream))
        assert server.call(CHAT, chat("One more"), **ANN)[0] == 429
        assert server.call(CHAT, chat("May I?"), **BOB)[0] == 200
        load = server.get("/health")
        assert load["running"] + load["queued"] == 8
        server.pause_s = 0
        for event in [first, *events]:
            texts[event["choices"][0]["index"]] += event["choices"][0]["delta"]["content"]
    assert texts == undisturbed


@pytest.fixture
def impatient(server, monkeypatch):
    for name in ("HEADERS_TIMEOUT_S", "SEND_TIMEOUT_S"):
        monkeypatch.setattr(connections, name, 0.5)
    monkeypatch.setattr(connections, "CHECK_EVERY_S", 0.1)
    monkeypatch.setattr(bodies, "BODY_TIMEOUT_S", 0.5)
    return server


def connect(server, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", server.port), 20, (source, 0))


def head(path, length, key="ann"):
    lines = [f"POST {path} HTTP/1.1", "Host: a", f"Authorization: Bearer {key}"]
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.mark.parametrize(
    ("opening", "drip", "answer"),
    [
        (b"", b"", b""),
        (b"GET /hea", b"", b""),
        (b"GET /health HTTP/1.1\r\nA: ", b"a", b""),
        (HEALTH + b"GET /hea", b"", b"200"),
        (HEALTH, b"G", b"200"),
        (head(CHAT, 9999), b" ", b"408"),
        (head(CHAT, 9999, key="wrong"), b" ", b"401"),
        (head(CHAT, 1 << 30), b" ", b"413"),
    ],
    ids=["silent", "half a line", "headers", "pipelined", "second", "body", "no key", "too large"],
)
def test_a_request_that_stalls_or_trickles_is_hung_up_on(impatient, opening, drip, answer):
    deadline, heard = time.monotonic() + 15, b""
    with connect(impatient) as sock, contextlib.suppress(ConnectionError):
        sock.sendall(opening)
        while True:
            assert time.monotonic() < deadline
            if not select.select([sock], [], [], 0.05)[0]:
                sock.sendall(drip)
            elif more := sock.recv(1 << 16):
                heard += more
            else:
                break
    assert heard[9:12] == answer


def test_a_client_that_stops_reading_is_hung_up_on(impatient):
    """It asks for far more of the page than any buffer holds."""
    with connect(impatient) as sock, pytest.raises(ConnectionError):
        while True:
            sock.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n" * 100)


def test_a_slow_reply_and_an_idle_connection_are_not_stalls(impatient):
    impatient.pause_s, raw = 0.6, json.dumps(chat("Hi")).encode()
    with connect(impatient) as sock, sock.makefile("rb") as replies:
        sock.sendall(head(CHAT, len(raw)) + raw)
        assert b"200" in replies.readline()
        time.sleep(1)
        sock.sendall(HEALTH.replace(b"Host", b"Connection: close\r\nHost"))
        assert b'"healthy":true' in replies.read()


@needs_a_second_loopback
def test_an_address_with_too_many_connections_loses_its_own_oldest(server):
    most = 4 + 4 + connections.SPARE_CONNECTIONS
    with contextlib.ExitStack() as stack:
        other = stack.enter_context(connect(server))
        flood = [stack.enter_context(connect(server, "127.0.0.2")) for _ in range(most + 3)]

        def closed():
            poll = select.poll()
            for sock in (other, *flood):
                poll.register(sock, select.POLLIN)
            return {descriptor for descriptor, _ in poll.poll(0)}

        until(lambda: len(closed()) >= 3, 5)
        assert closed() == {sock.fileno() for sock in flood[:3]}
        assert server.call("/health", source="127.0.0.2")[0] == 200
