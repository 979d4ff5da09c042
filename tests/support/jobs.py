"""Ranks as processes, started as a user would start them, in the current folder."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from tests.support import PYTHONPATH
from tests.support.runs import Result

MLXCLUSTER = [sys.executable, "-m", "mlxcluster"]
TOKEN = "a token of the tests' own"
INIT = "group = mlxcluster.init()"
PRELUDE = """\
import json, os, signal, sys, time
import numpy as np
import mlxcluster

def say(value):
    print(f"SAID {json.dumps([group.rank, value])}\\n", end="", flush=True)
"""


class Job:
    def __init__(self, command, env, number):
        self.files = [Path(f"job-{number}.{name}") for name in ("out", "err")]
        env = os.environ | {"PYTHONPATH": PYTHONPATH} | {k: str(v) for k, v in env.items()}
        with self.files[0].open("w") as out, self.files[1].open("w") as err:
            self.process = psutil.Popen(
                list(map(str, command)),
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    def output(self):
        return [file.read_text("utf-8") for file in self.files]

    def finish(self, timeout_s=150):
        try:
            return Result(self.process.wait(timeout_s), *self.output())
        except psutil.TimeoutExpired:
            raise AssertionError("\n".join(["It did not end.", *self.output()])) from None

    def wait_for(self, text, times=1):
        until(
            lambda: "".join(self.output()).count(text) >= times or self.process.poll() is not None
        )
        assert "".join(self.output()).count(text) >= times, self.output()
        return self


class Jobs:
    def __init__(self):
        self._started = []

    def script(self, body, name="script.py", init=INIT):
        Path(name).write_text(f"{PRELUDE}\n{init}\n{textwrap.dedent(body)}", encoding="utf-8")
        return name

    def start(self, command, **env):
        self._started.append(Job(command, env, len(self._started)))
        return self._started[-1]

    def mlxcluster(self, line, **env):
        return self.start([*MLXCLUSTER, *shlex.split(line.replace("\\", "/"))], **env)

    def run(self, body, flags, **env):
        return self.mlxcluster(f"run {self.script(body)} {flags}", **env).finish()

    def by_hand(self, body, prefixes, address="127.0.0.1", each=lambda rank: {}, init=INIT, **env):
        """A rank behind each prefix, such as a namespace's."""
        script, size = self.script(body, init=init), len(prefixes)
        env = {"MASTER_ADDR": address, "MASTER_PORT": free_port(), "MLXCLUSTER_TOKEN": TOKEN, **env}
        return [
            self.start(
                [*prefix, sys.executable, script],
                **{"RANK": rank, "WORLD_SIZE": size} | env | each(rank),
            )
            for rank, prefix in enumerate(prefixes)
        ]

    def close(self):
        for job in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*job.process.children(recursive=True), job.process]:
                    process.kill()


def said(*results):
    """What the ranks passed to `say`, by rank."""
    found = re.findall(r"SAID (.*)", "\n".join(result.ok().out for result in results))
    return [value for _, value in sorted(map(json.loads, found), key=lambda pair: pair[0])]


def finish(ranks):
    return [rank.finish() for rank in ranks]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
