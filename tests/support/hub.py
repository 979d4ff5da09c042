"""A stand-in for the hub on loopback, for the real client to fetch from."""

import contextlib
import hashlib
import http.server
import os
import re
import subprocess
import sys
import threading

COMMIT = "a" * 40
# Put before each script, so that a client that calls on any other host fails before it gets there.
ONLY_LOOPBACK = """
import os, sys

def only_loopback(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host != "127.0.0.1":
            print("contacted", host, flush=True)
            os._exit(1)

sys.addaudithook(only_loopback)
"""
GATED = object()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.body_at(self.path)
        asked = self.server.has_ranges and re.fullmatch(
            r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")
        )
        if body is GATED:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            body = b""
        else:
            body = body.encode() if isinstance(body, str) else body or b""
            self.send_response(404 if not body else 206 if asked else 200)
        is_large = self.path.endswith(".safetensors")
        self.send_header("ETag", (hashlib.sha256 if is_large else hashlib.sha1)(body).hexdigest())
        body = body[int(asked[1]) : int(asked[2]) + 1] if asked else body
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@contextlib.contextmanager
def hub(body_at, script, cache):
    """Gives `fetch(name)`, which is what the script prints in a process that uses this hub."""

    def fetch(name, **extra):
        env = {**os.environ, "HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), **extra}
        command = [sys.executable, "-c", ONLY_LOOPBACK + script, name]
        done = subprocess.run(command, env=env, capture_output=True, check=False)
        return (done.stdout or done.stderr).decode().strip()

    with serving(body_at) as (_, endpoint):
        yield fetch


@contextlib.contextmanager
def serving(body_at):
    """Gives the server and its URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.body_at, server.has_ranges = body_at, False
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server, f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
