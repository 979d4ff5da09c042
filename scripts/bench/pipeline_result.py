"""GRPO on a model that no host can train alone, with one host killed on the way and brought back.

    sudo python scripts/bench/pipeline_result.py --data TLDR_FOLDER --out results/split

Linux only, from a checkout, with the model in the hub's cache. The three hosts are network
namespaces on one switch, and the kernel holds each to a memory limit by a control group. First one
host tries alone under that limit. Other flags go to `mlxcluster train`. It prints the change in
held-out reward with its paired interval, whatever came of it.
"""

import argparse
import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import grpo_runs as runs
from scipy.stats import ttest_rel

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.hosts import Lab

TRAIN = shlex.split(
    "train --algo grpo --model HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize 4 --task summarize "
    "--reward length --reward rouge_l --target-tokens 24 --max-tokens 48 --group-size 4 --steps 12 "
    "--max-prompt-tokens 320 --long-prompts skip --val-examples 120"
)
BACKENDS = ("torch", "mlx", "torch")
LIMIT_MB, MAX_MEMORY_MB = 1600, 1400
KILLED_AFTER_STEP, AWAY_S = 4, 30
LEANEST = ["--parallel=dp", "--grad-checkpoint", "--micro-batch=1", "--val-examples=0"]
CGROUPS = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def memory_limit(name: str) -> Iterator[list[str]]:
    """A prefix for commands, which then share the limit."""
    is_v2 = (CGROUPS / "cgroup.controllers").exists()
    own = next(x for x in Path("/proc/self/cgroup").read_text().split() if is_v2 or "memory" in x)
    group = (CGROUPS if is_v2 else CGROUPS / f"memory{own.rpartition(':')[2]}") / name
    group.mkdir()
    try:
        (group / ("memory.max" if is_v2 else "memory.limit_in_bytes")).write_text(f"{LIMIT_MB}M")
        yield ["sh", "-c", f'echo $$ > {group / "cgroup.procs"} && exec "$@"', "sh"]
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.2)
        group.rmdir()


def kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def train(out: Path, more: list[str]) -> None:
    variables = {"MLXCLUSTER_CODE": secrets.token_hex(8), "HF_HUB_OFFLINE": "1"}
    variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    with Lab() as lab:
        lab.switch(hosts := lab.hosts(len(BACKENDS)))
        limits = [lab.enter_context(memory_limit(host.name)) for host in hosts]

        def start(host: int, *words: str) -> subprocess.Popen[bytes]:
            command = runs.command(*words, backend=BACKENDS[host])
            home = {"MLXCLUSTER_HOME": str(out / f"home-{host}")}
            with (out / f"host-{host}.log").open("ab") as log:
                process = subprocess.Popen(
                    [*limits[host], *hosts[host].prefix, *command],
                    stdout=log,
                    stderr=log,
                    env=os.environ | variables | home,
                    start_new_session=True,
                )
            lab.callback(kill, process)
            return process

        def await_step(step: int) -> None:
            while not (
                (out / "run/metrics.jsonl").exists() and runs.metrics(out / "run")[step - 1 :]
            ):
                if first.poll() is not None:
                    sys.exit(f"The run has failed. See {out / 'host-0.log'}.")
                time.sleep(1)

        alone = start(0, *TRAIN, *more, *LEANEST, f"--out={out / 'alone'}")
        print(f"Alone under {LIMIT_MB} MB: exit code {alone.wait()}.", flush=True)
        fleet = [
            "-n",
            "3",
            "--name=bench",
            f"--max-memory={MAX_MEMORY_MB}MB",
            f"--out={out / 'run'}",
        ]
        first = start(0, *TRAIN, *more, *fleet)
        second, _ = (start(host, "join", "bench") for host in (1, 2))
        await_step(KILLED_AFTER_STEP)
        time.sleep(runs.metrics(out / "run")[-1]["step_seconds"] / 4)
        kill(second)
        time.sleep(AWAY_S)
        start(1, "join", "bench")
        print(f"On three hosts: exit code {first.wait()}.")


def report(run: Path) -> None:
    steps = runs.metrics(run)
    print("Ranks in each step:", *(line["world_size"] for line in steps))
    print("Seconds:", *(round(line["step_seconds"]) for line in steps))
    lines = [*map(json.loads, (run / "validation.jsonl").read_text("utf-8").split("\n")[:-1])]
    before, after = (
        [
            {"reward": x["reward"], **x["rewards"], "tokens": x["tokens"]}
            for x in lines
            if x["step"] == step
        ]
        for step in (0, steps[-1]["step"])
    )
    for name in before[0]:
        old, new = ([row[name] for row in rows] for rows in (before, after))
        low, high = (test := ttest_rel(new, old)).confidence_interval()
        change = (
            f"{fmean(new) - fmean(old):+.3f} ({low:+.3f} to {high:+.3f}), p = {test.pvalue:.1g}"
        )
        print(
            f"{name} on {len(old)} held-out posts: {fmean(old):.3f} to {fmean(new):.3f}, {change}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True)
    args, more = parser.parse_known_args()
    (out := args.out.absolute()).mkdir(parents=True)
    train(out, more)
    report(out / "run")
    plot = runs.command("plot", "run", "--metric=reward", "--metric=completion_tokens")
    subprocess.run([*plot, "--out=curves.png"], cwd=out, check=True)


if __name__ == "__main__":
    main()
