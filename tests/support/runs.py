"""Running `mlxcluster train` on a tiny model, in this process or as a user would."""

import contextlib
import io
import json
import logging
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
from rich.console import Console

from mlxcluster.cli.main import main
from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.training.driver import train
from mlxcluster.tui.progress import Progress
from tests.support import ROOT
from tests.support.backends import on_the_cpu
from tests.support.forked_ranks import forked_ranks
from tests.support.ranks import on_ranks

SMALL = (
    "--steps 3 --group-size 4 --prompts-per-step 3 --max-tokens 12 --target-tokens 5 "
    "--val-examples 3 --dtype fp32 --device cpu --lr 0.01 --out run"
)
ENDLESS = "--steps 1000000 --val-examples 0"


@dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.err
        return self

    def fails(self, code, *phrases):
        assert self.code == code, self.out + self.err
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in self.err
        return self


def train_in_threads(backends, flags):
    """`mlxcluster train` on ranks that are threads of this process, and so import nothing anew."""
    given = parse_train_arguments(shlex.split(flags))
    voice = SimpleNamespace(write_to=lambda path: None, speak=lambda is_on: None)

    def rank(group):
        rank_env = RankEnv(rank=group.rank, size=group.size, one_host=True)
        xp, display = on_the_cpu(backends[group.rank]), Progress(Console(file=io.StringIO()))
        train(given.settings, given.plan, xp, rank_env, group, display, voice)

    on_ranks(len(backends), rank, backends=backends)


class Cli:
    """Works in the current folder, where it puts `posts.jsonl`."""

    def __init__(self, model, capsys):
        self._base = ["--algo", "grpo", "--model", str(model), "--data", "posts.jsonl"]
        self._capsys = capsys
        self._started = []
        rows = [
            {"prompt": f"Post {i}: " + "la " * (i % 7), "completion": f"A {i}"} for i in range(60)
        ]
        write_rows("posts.jsonl", rows)

    def train(self, flags=""):
        """A small run. Later flags override earlier ones."""
        return self.run(self.train_arguments(flags))

    def train_arguments(self, flags):
        return ["train", *self._base, *shlex.split(f"{SMALL} {flags}")]

    def resume(self, flags):
        return self.run(["train", "-r", *shlex.split(flags)])

    def command(self, line):
        return self.run(shlex.split(line.replace("\\", "/")))

    def run(self, arguments):
        if "--local" not in arguments:
            return self._run_here(arguments)
        if sys.platform != "linux":  # Elsewhere it is not safe to fork.
            return self.finish(self.spawn(arguments))
        out, err = Path("out.txt").absolute(), Path("err.txt").absolute()
        out.write_text("")
        err.write_text("")
        with forked_ranks(out, err):
            ours = self._run_here(arguments)
        return Result(ours.code, out.read_text() + ours.out, err.read_text() + ours.err)

    def _run_here(self, arguments):
        self._capsys.readouterr()
        try:
            code = main(arguments)
        except SystemExit as stop:
            code = stop.code
        return Result(code, *self._capsys.readouterr())

    def start(self, flags):
        """A run that goes on until it is stopped, once it has a few steps behind it."""
        return self._start(self.train_arguments(f"{ENDLESS} {flags}"))

    def start_light(self, flags):
        return self._start(shlex.split(f"train {light_run()} {flags}"))

    def _start(self, arguments):
        process = self.spawn(arguments)
        deadline = time.monotonic() + 180
        while len(lines("run/metrics.jsonl")) < 3:
            assert process.poll() is None, self.finish(process).err
            assert time.monotonic() < deadline
            time.sleep(0.05)
        ranks = sorted(psutil.Process(process.pid).children(), key=lambda child: child.pid)
        self._started += ranks
        return process, ranks

    def spawn(self, arguments, **options):
        with Path("out.txt").open("w") as out, Path("err.txt").open("w") as err:
            process = subprocess.Popen(
                [sys.executable, "-m", "mlxcluster", *arguments],
                **{"stdout": out, "stderr": err, "start_new_session": True, **options},
            )
        self._started.append(psutil.Process(process.pid))
        return process

    def finish(self, process, timeout_s=500):
        code = process.wait(timeout_s)
        return Result(code, *(Path(name).read_text("utf-8") for name in ("out.txt", "err.txt")))

    def close(self):
        for process in self._started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for name in ("mlxcluster", "applications", "evaluation", "torch_compat"):
            logging.getLogger(name).handlers = []
            logging.getLogger(name).propagate = True


def light_run():
    """Writes a corpus, and gives the flags of an endless run whose ranks need no transformers."""
    Path("corpus.txt").write_text("".join(f"Line {i}.\n" for i in range(200)))
    model = shlex.quote(f"{ROOT / 'scripts/examples/model.py'}:bigram")
    return (
        f"--algo pretrain --model {model} --data corpus.txt --seq-len 8 --batch-size 6 "
        f"--device cpu --out run {ENDLESS}"
    )


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def lines(path):
    text = Path(path).read_text("utf-8") if Path(path).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def steps(run):
    return [line for line in lines(f"{run}/metrics.jsonl") if "loss" in line]


def validations(run):
    return [line for line in lines(f"{run}/metrics.jsonl") if "val_reward" in line]


def completions(run):
    return [(line["step"], line["completion"]) for line in lines(f"{run}/rollouts.jsonl")]


def column(rows, name):
    return [row[name] for row in rows]


def all_gone(processes, timeout_s=30):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    deadline = time.monotonic() + timeout_s
    while not all(map(is_gone, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return all(map(is_gone, processes))
