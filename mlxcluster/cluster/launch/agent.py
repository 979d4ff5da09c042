"""The agent that `--hostfile` runs over SSH, beside one rank.

It holds the launcher's lock, mirrors the launch spec's topics to and from the launcher, and ends
with its rank or its connection.
"""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import IO, Any

from mlxcluster import __version__
from mlxcluster.cluster.elastic.contacts import Contacts
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.cluster.launch.ssh import MARK
from mlxcluster.cluster.launch.supervisor import (
    ExitReport,
    ProcessTree,
    describe_exit,
    private_folder,
    start_rank,
    wait_until,
)

_writing = threading.Lock()


def main() -> int:
    orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    # Unbuffered stdin would be read a byte at a time, and Python's own must not be left locked.
    lines = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    job = json.loads(lines.readline())
    _send({})

    def listen() -> None:
        for line in lines:
            orders.put(json.loads(line))
        orders.put({"order": "stop"})

    threading.Thread(target=listen, daemon=True).start()
    if problem := _prepare(job):
        _send(_report(job["spec"]["rank"], problem, 2))
        return 2
    copiers: list[threading.Thread] = []

    def start() -> ProcessTree:
        # Through pipes, or whatever the rank leaves running would keep the SSH session open.
        pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        rank = start_rank(job["words"], spec, {"PYTHONUNBUFFERED": "1"}, **pipes)
        assert isinstance(rank.process, subprocess.Popen)
        for pair in ((rank.process.stdout, 1), (rank.process.stderr, 2)):
            copiers.append(threading.Thread(target=_copy, args=pair, daemon=True))
            copiers[-1].start()
        return rank

    with private_folder() as folder:
        spec = LaunchSpec(**job["spec"] | {"folder": folder})
        code = run_rank(spec, start, orders, _send, job["save_s"])
    for copier in copiers:
        copier.join(0.5)
    return min(abs(code), 254)


def _prepare(job: dict[str, Any]) -> str | None:
    if job["version"] != __version__:
        return f"has mlxcluster {__version__}, and the launcher {job['version']}. Use one release."
    try:
        os.chdir(job["folder"])
    except OSError:
        return f"has no folder {job['folder']}. Every host needs the job's files at the same path."
    os.environ.update(job["variables"])
    return None


def run_rank(
    spec: LaunchSpec,
    start: Callable[[], ProcessTree],
    orders: "queue.SimpleQueue[dict[str, Any]]",
    send: Callable[[dict[str, Any]], None],
    save_s: float,
) -> int:
    """Run one rank for a launcher on another machine, and return its exit code."""
    known, kill_at = set[str](), float("inf")
    lock = spec.launcher_lock()
    lock.acquire()
    rank = start()
    try:
        while True:
            code = rank.poll()
            for topic in (topic for topic in spec.topics() if topic not in known):
                known.add(topic)
                send({"topic": topic, "value": spec.read(topic)})
            if code and f"report-{spec.rank}" not in known:
                if contacts := Contacts.of(spec):
                    contacts.announce_exit()
                send(_report(spec.rank, describe_exit(code), 1, died=True))
            if code is not None:
                return code
            if time.monotonic() > kill_at:
                rank.kill()
            with contextlib.suppress(queue.Empty):
                order = orders.get(timeout=0.05)
                if "topic" in order:
                    known.add(order["topic"])
                    spec.publish(order["topic"], order["value"])
                else:
                    lock.release()
                    grace_s = save_s if order["order"] == "stop" else 0
                    kill_at = min(kill_at, time.monotonic() + grace_s)
    finally:
        lock.release()
        try:
            wait_until(lambda: rank.poll() is not None, save_s)
        finally:
            rank.kill()


def _report(rank: int, problem: str, exit_code: int, *, died: bool = False) -> dict[str, Any]:
    report = ExitReport(f"rank {rank} ({socket.gethostname()}) {problem}", exit_code, died=died)
    return {"topic": f"report-{rank}", "value": asdict(report)}


def _copy(stream: IO[bytes], descriptor: int) -> None:
    for line in stream:
        _write(line.replace(MARK, MARK[1:]), descriptor)


def _send(message: dict[str, Any]) -> None:
    _write(MARK + json.dumps(message).encode() + b"\n")


def _write(data: bytes, descriptor: int = 1) -> None:
    with _writing, contextlib.suppress(OSError):  # The launcher may be gone.
        while data:
            data = data[os.write(descriptor, data) :]


if __name__ == "__main__":
    sys.exit(main())
