"""The queue's overhead: from `submit` to output, and a map beside ProcessPoolExecutor's.

    python scripts/bench/jobs.py

It starts a queue of its own on loopback, with a state folder of its own. Each map is timed from a
cold start, so both sides pay for starting their processes.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mlxcluster

QUEUE = """
import secrets, sys
from mlxcluster.jobs import resources
from mlxcluster.jobs.queue.server import Server
with Server("bench", secrets.token_hex(16), resources.hardware()):
    print(flush=True)
    sys.stdin.read()
"""


def compute(item: int, seconds: float) -> int:
    """Uses that much CPU time, so that any overhead competes with it for the cores."""
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
    return item * item


@contextlib.contextmanager
def a_queue() -> Iterator[None]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", QUEUE], **pipes) as queue:
        queue.stdout.readline()
        yield


def seconds_to_output(command: list[str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"2 sales.csv\n"
        return time.perf_counter() - began


def rate(work: Callable[[], list[int]], calls: int) -> float:
    began = time.perf_counter()
    assert work() == [item * item for item in range(calls)]
    return calls / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--task-ms", type=float, default=10.0)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    items, lengths = range(flags.calls), [flags.task_ms / 1000] * flags.calls
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()

    def with_a_pool() -> list[int]:
        with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
            return list(pool.map(compute, items, lengths))

    def with_futures() -> list[int]:
        futures = list(map(mlxcluster.remote(compute).submit, items, lengths))
        return [future.result() for future in futures]

    ways = {
        "ProcessPoolExecutor.map": with_a_pool,
        "remote .map": lambda: mlxcluster.remote(compute).map(items, lengths),
        "remote .submit, a job for each": with_futures,
    }
    Path("job").mkdir()
    Path("job/report.sh").write_text("wc -l sales.csv | xargs\n", "utf-8")
    Path("sales.csv").write_text("region,amount\nnorth,1\n", "utf-8")
    submit = [sys.executable, "-m", "mlxcluster", "submit", "--source", "job"]
    submit += ["--input", "sales.csv:sales.csv", "--", "bash", "report.sh"]
    with a_queue():
        times = [seconds_to_output(submit) for _ in range(3 * flags.rounds)]
    print(f"submit to output: median {statistics.median(times):.2f} s, at most {max(times):.2f} s")

    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(flags.rounds):
        for name, work in ways.items():
            with a_queue():
                rates[name].append(rate(work, flags.calls))
    print(
        f"{flags.calls} calls of {flags.task_ms:g} ms on {cores} cores, median of {flags.rounds}:"
    )
    peer, *_ = medians = [statistics.median(found) for found in rates.values()]
    for name, median in zip(ways, medians, strict=True):
        print(f"  {name:32}{median:6.0f} calls/s  {median / peer:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in [name for name in os.environ if name.startswith("MLXCLUSTER_")]:
            del os.environ[name]
        os.environ["MLXCLUSTER_HOME"] = f"{folder}/home"
        os.chdir(folder)
        main()
        os.chdir(Path(folder).parent)
