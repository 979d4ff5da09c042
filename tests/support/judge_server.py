"""A server with OpenAI's API on loopback, whose replies a test scripts."""

import http.server
import json
import math
import threading
import time


def choice(*tokens, finish_reason="stop", logprobs=True):
    """A token is its text, or (text, {alternative: probability})."""
    pairs = [token if isinstance(token, tuple) else (token, {token: 1.0}) for token in tokens]
    entries = [
        {
            "token": text,
            "logprob": math.log(top.get(text, 1e-9)),
            "top_logprobs": [{"token": t, "logprob": math.log(p)} for t, p in top.items()],
        }
        for text, top in pairs
    ]
    content = "".join(text for text, _ in pairs).replace("Ġ", " ").replace("Ċ", "\n")
    return {
        "index": 0,
        "message": {"role": "assistant", "content": content},
        "finish_reason": finish_reason,
        "logprobs": {"content": entries} if logprobs else None,
    }


def rating(digit):
    return choice("Score", ":", f" {digit}")


def error(status, message="No.", headers=None, **fields):
    return status, {"error": {"message": message, **fields}}, headers or {}


def criterion(request):
    return request["messages"][-1]["content"].rpartition("Rate the summary's ")[2].split(".")[0]


def prompt_of(request):
    return "\n".join(message["content"] for message in request["messages"])


class JudgeServer(http.server.ThreadingHTTPServer):
    """`reply(request)` gives a choice, a list of them, an `error`, or "cut" for half a reply."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply = lambda request: rating(4)
        self.model = None
        self.prompt_tokens = lambda request: 1000  # None for a reply without usage.
        self.requests, self.times, self.headers = [], [], []
        self.in_flight = self.most_in_flight = 0
        self.lock = threading.Lock()

    def script(self, *replies):
        """These replies first, in order, and then the usual one."""
        queue, usual = list(replies), self.reply

        def reply(request):
            first = queue.pop(0) if queue else usual
            return first(request) if callable(first) else first

        self.reply = reply

    def handle_error(self, request, address):
        """A client that gave up is no news."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.headers.append(self.headers)
            server.times.append(time.monotonic())
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        reply = server.reply(request)
        with server.lock:
            server.in_flight -= 1
            tokens = server.prompt_tokens(request)
        usage = tokens and {"prompt_tokens": tokens, "completion_tokens": 10}
        success = (
            200,
            {
                "choices": reply if isinstance(reply, list) else [reply],
                "usage": usage,
                "model": server.model,
            },
            {},
        )
        status, body, headers = reply if isinstance(reply, tuple) else success
        raw = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(raw),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(raw[: len(raw) // 2] if reply == "cut" else raw)

    def log_message(self, *_):
        pass
