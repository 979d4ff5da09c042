"""GRPO on two ranks, each on a core of its own: equal, one slowed three times, and on a slow link.

    python scripts/bench/grpo_fleet.py --data TLDR_FOLDER
    python scripts/bench/grpo_fleet.py --data TLDR_FOLDER --only one:3 pair:6
    sudo python scripts/bench/grpo_fleet.py --data TLDR_FOLDER --only link:6

Linux only. Every prompt is the data's one of median length. A step has four, or as many as follow
the fleet's name. Four fill a batch of sampling, so a lone rank is no faster with more. Speed is in
tokens a second, prompts counted once. A core is slowed by two busy loops that share it with the
rank. `beside` is one rank with those loops on the other core, which shows what they alone cost it.
`lagging` is the slow pair with `--rollout-lag 1`. The link is a veth pair between two network
namespaces. Run it alone, since it goes on draining while its ranks are stopped.

A shared machine's speed drifts by more than the differences that are looked for. So the fleets take
turns of a second, while the others are stopped. Each is charged for its own turns alone, and all
are timed over the same span. Allow 3 GB of memory for each rank of them all.
"""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import grpo_runs as runs
import numpy as np
from collectives import shaped_link

LINK_BITS = 50e6
PROMPTS = 4
TURN_S, POLL_S = 1.0, 0.05
# The share of its core that each rank gets.
FLEETS = {"one": [1], "slow": [1 / 3], "slow-pair": [1, 1 / 3], "lagging": [1, 1 / 3]}
FLEETS |= {"beside": [1], "pair": [1, 1], "link": [1, 1]}
USUAL = ["one", "slow", "slow-pair", "slow-pair:8"]


@contextlib.contextmanager
def started(words: list[str], kind: str) -> Iterator[tuple[list[runs.Child], list[int]]]:
    """The ranks, and the ids of all the processes."""
    shares, shaped = FLEETS[kind], kind == "link"
    variables = runs.by_hand(len(shares), shaped=shaped)
    with contextlib.ExitStack() as stack:
        link = shaped_link(f"{LINK_BITS:.0f}bit", burst="16kb")
        prefixes = stack.enter_context(link) if shaped else [[], []]
        cores, ranks, pids = sorted(os.sched_getaffinity(0)), [], []
        fast, slow = (["taskset", "--cpu-list", str(core)] for core in cores[:2])
        for _ in range(2 if min(shares) < 1 or kind == "beside" else 0):
            busy = subprocess.Popen([*slow, sys.executable, "-c", "while True: pass"])
            pids.append(stack.enter_context(busy).pid)
            stack.callback(busy.kill)
        for rank, share in enumerate(shares):
            # Cores differ too, so a slowed rank has the same one alone as in company.
            pinned = slow if rank or share < 1 else fast
            ranks.append(runs.Child([*prefixes[rank], *pinned, *words], variables | {"RANK": rank}))
            stack.callback(ranks[-1].process.kill)
        yield ranks, pids + [child.process.pid for child in ranks]


class Fleet:
    """A run that goes on only in its turns."""

    def __init__(self, ranks: list[runs.Child], pids: list[int], out: Path) -> None:
        self._ranks, self._pids, self._out = ranks, pids, out
        self._ran_s, self._ends_s = 0.0, list[float]()  # By a clock of its own turns.
        # The first step is left out, and so is the one balanced by the first one's timings.
        self._untimed = 1 if len(ranks) == 1 else 2
        self._signal(signal.SIGSTOP)

    def run_until(self, until_s: float) -> None:
        self._signal(signal.SIGCONT)
        while self._ran_s < until_s:
            self._poll()
        self._signal(signal.SIGSTOP)

    @property
    def bounds_s(self) -> list[float]:
        """When the first timed step began, and when each ended."""
        return self._ends_s[self._untimed - 1 :]

    @property
    def steps(self) -> list[tuple[float, dict[str, Any]]]:
        seconds = np.diff(self.bounds_s)
        return list(zip(seconds, runs.metrics(self._out)[self._untimed :], strict=False))

    def _poll(self) -> None:
        began = time.perf_counter()
        time.sleep(POLL_S)
        for child in self._ranks:
            child.check_alive()
        done = len(runs.metrics(self._out)) if (self._out / "metrics.jsonl").exists() else 0
        self._ran_s += time.perf_counter() - began
        self._ends_s += [self._ran_s] * (done - len(self._ends_s))

    def _signal(self, number: int) -> None:
        for pid in self._pids:
            os.kill(pid, number)


def common_span(fleets: Iterable[Fleet]) -> tuple[float, float]:
    bounds = [fleet.bounds_s for fleet in fleets]
    return (max(x[0] for x in bounds), min(x[-1] for x in bounds)) if all(bounds) else (0, 0)


def report_traffic(fleet: Fleet) -> None:
    for seconds, line in fleet.steps:
        share = 8 * line["bytes_sent"] / LINK_BITS / seconds
        what = "with the replicas' check" if "drift" in line else "plain"
        print(f"  {line['bytes_sent'] / 1e6:.1f} MB, {what}: {share:.1%} of the step")


def main() -> None:
    from mlxcluster.lm import ChatEncoder, find_model

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="by default the bundled sample")
    parser.add_argument("--model", default=runs.MODEL)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--seconds", type=float, default=300, help="the least span that is timed")
    parser.add_argument("--only", nargs="+", default=USUAL, help=f"of {', '.join(FLEETS)}")
    args, more = parser.parse_known_args()
    kinds = {name: name.partition(":")[0] for name in args.only}
    if not set(kinds.values()) <= FLEETS.keys() or len(os.sched_getaffinity(0)) < 2:
        parser.error(f"It needs two cores, and fleets among {', '.join(FLEETS)}.")
    for number in (signal.SIGTERM, signal.SIGHUP):  # Or stopped ranks would stay behind.
        signal.signal(number, signal.default_int_handler)
    chat, source = runs.chat(runs.median_prompt(args.data)), find_model(args.model)
    prompt_tokens = len(ChatEncoder(source).prompt(chat))
    prompts = {name: int(name.partition(":")[2] or PROMPTS) for name in args.only}
    fleets: dict[str, Fleet] = {}
    speeds: dict[str, float] = {}

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        flags = {"model": source.folder, "backend": args.backend, "transport": "socket"}
        flags |= {"data": runs.write_prompts(Path(folder, "prompt.jsonl"), [chat]), "steps": 10**4}
        for name, count in prompts.items():
            out = Path(folder, name)
            words = runs.train(**flags, **runs.STEADY, prompts_per_step=count, out=out) + more
            words += ["--rollout-lag=1"] * (kinds[name] == "lagging")
            fleets[name] = Fleet(*stack.enter_context(started(words, kinds[name])), out)
        # All take turns from first to last. Ranks time themselves, and would misjudge a change.
        for turn in itertools.count(1):
            for fleet in fleets.values():
                fleet.run_until(turn * TURN_S)
            first_s, last_s = common_span(fleets.values())
            if last_s - first_s >= args.seconds:
                break

        print(f"Timed for {last_s - first_s:.0f} s. A step that is partly in counts pro rata.")
        for name, fleet in fleets.items():
            lengths = np.array([line["completion_tokens"] for _, line in fleet.steps])
            done = np.cumsum([0, *prompts[name] * (prompt_tokens + runs.GROUP_SIZE * lengths)])
            before, after = np.interp([first_s, last_s], fleet.bounds_s, done)
            speeds[name] = (after - before) / (last_s - first_s)
            each = " ".join(f"{seconds:.1f}" for seconds, _ in fleet.steps)
            print(f"{name:12}{speeds[name]:6.1f} tokens/s, {prompts[name]} prompts in {each} s")
            if kinds[name] == "link":
                report_traffic(fleet)

    def lone(kind: str, count: int) -> float | None:
        """With as many prompts, or the nearest to that."""
        names = [name for name in speeds if kinds[name] == kind]
        return speeds[min(names, key=lambda x: abs(prompts[x] - count))] if names else None

    for name in (name for name in speeds if len(FLEETS[kinds[name]]) > 1):
        found = {kind: lone(kind, prompts[name]) for kind in ("one", "beside")}
        ratios = [f"{speeds[name] / x:.3f}x {kind}" for kind, x in found.items() if x]
        alone = [lone("one" if x == 1 else "slow", prompts[name]) for x in FLEETS[kinds[name]]]
        ratios += [f"{speeds[name] / sum(alone):.1%} of their sum"] if all(alone) else []
        if ratios:
            print(f"{name} is {', '.join(ratios)}.")


if __name__ == "__main__":
    main()
