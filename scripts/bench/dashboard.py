"""What the dashboard costs a run, and how it responds with 32 ranks. POSIX only.

    python scripts/bench/dashboard.py

For the cost, ranks fill every core with short synchronous steps, so that whatever the dashboard
takes from one rank, all lose. The same job goes back and forth between spells with no monitor at
all and spells with the monitors and the real dashboard, on a terminal of 160 by 45 whose curves
and logs are full.
"""

import argparse
import contextlib
import fcntl
import os
import queue
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time

import numpy as np
import psutil

from mlxcluster.cluster import telemetry
from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.cluster.placement import LinkSettings, Placement
from mlxcluster.cluster.rendezvous.join import join
from mlxcluster.collectives import Group

CURVES = ("loss", "reward", "grad_norm", "completion_tokens", "lr", "step_seconds", "truncated")
HISTORY = 2000
SPELL_S = 2.0


class Screen:
    """`mlxcluster dashboard`, on a pseudo-terminal."""

    def __init__(self) -> None:
        self._keys, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 45, 160, 0, 0))
        command = [sys.executable, "-m", "mlxcluster", "dashboard", "bench"]
        env = os.environ | {"TERM": "xterm-256color"}
        self.process = psutil.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        self._painted: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()
        self.press(b"", b"curves")

    def press(self, key: bytes, expected: bytes) -> float:
        """The seconds until that text is painted."""
        began, seen = time.perf_counter(), b""
        os.write(self._keys, key)
        while expected not in seen:
            seen += self._painted.get(timeout=60)
        return time.perf_counter() - began

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            while data := os.read(self._keys, 1 << 16):
                self._painted.put(data)


class Work:
    def __init__(self, group: Group) -> None:
        self.group, self.step, self._rng = group, HISTORY, np.random.default_rng(group.rank)
        self._matrix = self._rng.random((700, 700), np.float32)

    @contextlib.contextmanager
    def watched(self):
        with telemetry.watching("bench", "bench"):
            telemetry.attach(self.group)
            telemetry.plan(total_steps=10**6, history=map(self._line, range(HISTORY)))
            for step in range(400):
                telemetry.log(f"Step {step}: a line about as long as those that training logs.")
            yield
        self.group.carry(None)

    def spell(self, seconds: float, *, idle_s: float = 0.0) -> float:
        """Steps a second."""
        self.group.barrier()
        began, first, over = time.perf_counter(), self.step, False
        while not over:
            telemetry.update(status="learning")
            time.sleep(idle_s) if idle_s else self._matrix @ self._matrix
            over = self.group.all_reduce(int(time.perf_counter() - began > seconds))
            self.step += 1
            telemetry.metrics(self._line(self.step))
            telemetry.samples([{"completion": f"Summary {self.step}. " * 20, "reward": 0.5}] * 8)
            telemetry.log(f"Step {self.step} is done.")
        return (self.step - first) / (time.perf_counter() - began)

    def _line(self, step: int) -> dict[str, float]:
        return {"step": step} | dict(zip(CURVES, self._rng.random(7).tolist(), strict=True))


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def cost(work: Work, pairs: int, screen: Screen | None) -> None:
    ratios, began_s = [], screen and cpu_s(screen.process)
    for pair in range(pairs):
        speeds = {}
        for watched in (True, False) if pair % 2 else (False, True):
            with work.watched() if watched else contextlib.nullcontext():
                if screen:
                    screen.process.resume() if watched else screen.process.suspend()
                speeds[watched] = work.spell(SPELL_S)
        ratios.append(speeds[True] / speeds[False])
    if screen:
        mean, error = statistics.fmean(ratios), 1.96 * statistics.stdev(ratios) / pairs**0.5
        share = (cpu_s(screen.process) - began_s) / (pairs * SPELL_S)
        print(f"{work.group.size} busy ranks, {speeds[False]:.0f} steps a second")
        print(f"  throughput with the dashboard: {mean:.3f} ± {error:.3f} of that without")
        print(f"  the dashboard's process: {share:.1%} of a core")


def response(work: Work, screen: Screen | None) -> None:
    seconds: list[float] = []

    def press_keys(screen: Screen) -> None:
        for _ in range(5):
            for key, expected in ((b"l", b"scroll"), (b"l", b"curves"), (b"\r", b"its logs")):
                time.sleep(0.3)
                seconds.append(screen.press(key, expected))
            screen.press(b"\r", b"curves")

    with work.watched():
        work.spell(3, idle_s=1)
        began_s = cpu_s(psutil.Process()), screen and cpu_s(screen.process)
        elapsed_s = -time.perf_counter()
        work.spell(10, idle_s=1)
        elapsed_s += time.perf_counter()
        if screen:
            print(f"{work.group.size} ranks that sleep through steps of a second")
            rank_s = cpu_s(psutil.Process()) - began_s[0]
            print(f"  rank 0, with its heartbeats and steps: {rank_s / elapsed_s:.1%} of a core")
            screen_s = cpu_s(screen.process) - began_s[1]
            print(f"  the dashboard's process: {screen_s / elapsed_s:.1%} of a core")
            press_keys(screen)
            print(f"  from a key to its page: {statistics.median(seconds) * 1000:.0f} ms")
        work.group.barrier()


def as_a_rank(flags: argparse.Namespace) -> None:
    with join(read_rank_env(), LinkSettings(), Placement("numpy", "cpu")) as group:
        work = Work(group)
        with work.watched():
            screen = Screen() if group.rank == 0 else None
            group.barrier()
        try:
            cost(work, flags.pairs, screen) if flags.part == "cost" else response(work, screen)
        finally:
            if screen:
                screen.process.kill()


def launch(size: int, part: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        shared = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        shared |= {"MLXCLUSTER_HOME": home, "OPENBLAS_NUM_THREADS": 1}
        env = os.environ | {name: str(value) for name, value in shared.items()}
        command = [sys.executable, *sys.argv, "--part", part, "--as-rank"]
        for rank in [subprocess.Popen(command, env=env | {"RANK": str(r)}) for r in range(size)]:
            rank.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=40, help="Of spells, with and without.")
    parser.add_argument("--part", choices=["cost", "response"])
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_rank:
        as_a_rank(flags)
    else:
        for part, size in {"cost": max(2, os.cpu_count() or 2), "response": 32}.items():
            if flags.part in (None, part):
                launch(size, part)
