"""llama.cpp's own server, where it is installed."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="llama-server is not on PATH"
)


def post(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as reply:
        return json.load(reply)


@contextlib.contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = (
        f"llama-server --host 127.0.0.1 --port {port} --ctx-size 2048 --parallel 1 --threads 1"
    )
    with subprocess.Popen([*command.split(), "--model", str(file)]) as server:
        try:
            deadline = time.monotonic() + 60
            while True:
                with contextlib.suppress(OSError):
                    post(f"http://127.0.0.1:{port}/health")
                    break
                assert server.poll() is None, "llama.cpp does not load the file"
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()
