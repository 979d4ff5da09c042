"""A stand-in for the hub on loopback, for the real client to fetch from."""

import contextlib
import hashlib
import http.server
import os
import subprocess
import sys
import threading

COMMIT = "a" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.body_at(self.path)
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or "")))
        self.send_header("ETag", hashlib.sha1((body or "").encode()).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body.encode())

    do_HEAD = do_GET


@contextlib.contextmanager
def hub(body_at, script, cache):
    """Gives `fetch(name)`, which is what the script prints in a process that uses this hub."""

    def fetch(name, **extra):
        env = {**os.environ, "HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), **extra}
        done = subprocess.run(
            [sys.executable, "-c", script, name], env=env, capture_output=True, check=False
        )
        return (done.stdout or done.stderr).decode().strip()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.body_at, endpoint = body_at, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield fetch
        finally:
            server.shutdown()
