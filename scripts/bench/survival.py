"""How fast a node joins, and what a kill costs a GRPO run. Needs Linux, root and iproute2.

    sudo python scripts/bench/survival.py

Hosts are network namespaces with state folders of their own. Once a period, the node that leads
is killed with its launcher, so nobody tells the others. The peer is the same run's survivors,
undisturbed: the mean of their steps in that period, after the one that was redone.
"""

import argparse
import contextlib
import itertools
import os
import shlex
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.hosts import Lab
from tests.support.jobs import MLXCLUSTER, Job, Jobs, until
from tests.support.runs import steps

TRAIN = (
    "train --algo grpo --name bench --out run --steps 100000 --val-examples 0 --dtype fp32 "
    "--prompts-per-step 4 --group-size 2 --max-tokens 8 --data posts.csv"
)


def folder_of(host: int) -> Path:
    return next(Path(f"home-{host}/runs").glob("*/run"), Path("none")) if host else Path("run")


def watch(folder: Path, seconds: float) -> list[tuple[float, dict[str, float]]]:
    """Each new step, and when it was written."""
    began, known = time.monotonic(), len(steps(folder))
    seen: list[tuple[float, dict[str, float]]] = []
    while (now := time.monotonic() - began) < seconds:
        seen += [(now, line) for line in steps(folder)[known + len(seen) :]]
        time.sleep(0.02)
    return seen


def kill_and_measure(nodes: list[Job], victim: int, period_s: float) -> None:
    heir, ranks = folder_of(victim + 1), len(nodes) - victim - 1
    done = len(steps(heir))
    until(lambda: len(steps(heir)) > done)
    time.sleep(0.9 * steps(heir)[-1]["step_seconds"])  # Late in a step, so that most is lost.
    os.killpg(nodes[victim].process.pid, signal.SIGKILL)
    seen = [x for x in watch(heir, period_s) if x[1]["world_size"] == ranks]
    (first_s, redone), last_s = seen[0], seen[-1][0]
    step_s = (last_s - first_s) / (len(seen) - 1)
    # The work that the victim's last step had done counts as time lost, too.
    spent_s = last_s + 0.9 * steps(heir)[done]["step_seconds"]
    committed = steps(folder_of(victim))
    print(
        f"{ranks + 1} to {ranks} nodes: resumed after {first_s - redone['step_seconds']:.2f} s, "
        f"steps of {step_s:.1f} s, {len(seen) * step_s / spent_s:.1%} of the undisturbed "
        f"throughput, {sum(line not in steps(heir) for line in committed)} committed steps lost"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--period", type=float, default=60.0, help="Seconds between kills.")
    parser.add_argument("--flags", default="", help="More for `train`.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Lab() as lab, contextlib.closing(Jobs()) as jobs:
        os.chdir(folder)
        rows = (
            f"I have {n} cats and {m} dogs.,Pets" for n, m in itertools.product(range(9), "345")
        )
        Path("posts.csv").write_text("\n".join(["prompt,completion", *rows]), encoding="utf-8")
        lab.switch(hosts := lab.hosts(given.nodes))
        env = {"MLXCLUSTER_CODE": "benchmark", "HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1}

        def on(host: int, line: str) -> Job:
            command = [*hosts[host].prefix, *MLXCLUSTER, *shlex.split(line)]
            return jobs.start(command, MLXCLUSTER_HOME=Path(f"home-{host}").resolve(), **env)

        warm_up = f"{TRAIN} {given.flags} --steps 1 --out warm-up"  # The hosts cannot download.
        jobs.mlxcluster(warm_up, MLXCLUSTER_HOME="home").finish(600).ok()
        nodes = [on(0, f"{TRAIN} -n {given.nodes} {given.flags}").wait_for("Pairing code")]
        joins = []
        for host in range(1, given.nodes):
            began = time.monotonic()
            nodes.append(on(host, "join"))
            nodes[0].wait_for(f"has joined: {host + 1} of")
            joins.append(time.monotonic() - began)
        median_s = statistics.median(joins)
        print(f"From `join` to a member: median {median_s:.2f} s, at most {max(joins):.2f} s")
        until(lambda: len(steps("run")) >= 2, 600)
        for victim in range(given.nodes - 2):
            kill_and_measure(nodes, victim, given.period)


if __name__ == "__main__":
    main()
