"""GRPO on two ranks, each on a core of its own: equal, one slowed three times, and on a slow link.

    python scripts/bench/grpo_fleet.py --data TLDR_FOLDER
    sudo python scripts/bench/grpo_fleet.py --data TLDR_FOLDER --only pair link

Linux only. Every prompt is the data's one of median length, and a step has `--prompts` of them for
each full core. Speed is in tokens a second, prompts counted once, over all the rounds in which the
fleets take turns. A core is slowed by two busy loops that share it with the rank. The link is a
veth pair between two network namespaces.
"""

import argparse
import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpo_runs as runs
from collectives import shaped_link

LINK_BITS = 50e6
# The share of its core that each rank gets.
FLEETS = {"one": [1], "pair": [1, 1], "slow": [1 / 3], "slow-pair": [1, 1 / 3], "link": [1, 1]}


def run_ranks(words: list[str], shares: Sequence[float], *, shaped: bool) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        variables = {"MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": len(shares)}
    variables |= {"MASTER_ADDR": "10.0.0.1" if shaped else "127.0.0.1"}
    variables |= {"MLXCLUSTER_TOKEN": secrets.token_hex(16)}
    variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), 1)
    with contextlib.ExitStack() as stack:
        link = shaped_link(f"{LINK_BITS:.0f}bit", burst="16kb")
        prefixes = stack.enter_context(link) if shaped else [[], []]
        cores, ranks = sorted(os.sched_getaffinity(0)), []
        for rank, share in enumerate(shares):
            pinned = ["taskset", "--cpu-list", str(cores[rank])]
            for _ in range(round(1 / share) - 1):
                busy = subprocess.Popen([*pinned, sys.executable, "-c", "while True: pass"])
                stack.enter_context(busy)
                stack.callback(busy.kill)
            ranks.append(runs.Child([*prefixes[rank], *pinned, *words], variables | {"RANK": rank}))
            stack.callback(ranks[-1].process.kill)
        for child in ranks:
            child.wait()


def timed_steps(name: str, steps: int, flags: dict[str, Any], more: list[str]) -> list[Any]:
    """The first step is left out, and so is the one that is dealt by the first one's paces."""
    shares = FLEETS[name]
    untimed = 1 if len(shares) == 1 else 2
    steps = untimed + max(1, round(steps * min(1, sum(shares))))
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        words = runs.train(**flags, **runs.STEADY, steps=steps, out=out) + more
        run_ranks(words, shares, shaped=name == "link")
        return runs.metrics(out)[untimed:]


def report_traffic(lines: list[Any]) -> None:
    for line in lines:
        share = 8 * line["bytes_sent"] / LINK_BITS / line["step_seconds"]
        what = "with the replicas' check" if "drift" in line else "plain"
        print(f"  {line['bytes_sent'] / 1e6:.1f} MB, {what}: {share:.1%} of the step")


def main() -> None:
    from mlxcluster.lm import Tokenizer, find_model

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="by default the bundled sample")
    parser.add_argument("--model", default=runs.MODEL)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed a round; fewer on a slow core")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=FLEETS, default=list(FLEETS)[:4])
    args, more = parser.parse_known_args()
    chat, source = runs.chat(runs.median_prompt(args.data)), find_model(args.model)
    prompt_tokens = len(Tokenizer(source).encode_chat(chat))
    tokens, seconds = dict.fromkeys(args.only, 0.0), dict.fromkeys(args.only, 0.0)

    with tempfile.TemporaryDirectory() as folder:
        flags = {"model": source.folder, "backend": args.backend, "transport": "socket"}
        flags |= {"data": runs.write_prompts(Path(folder, "prompt.jsonl"), [chat])}
        for name in args.only * args.rounds:
            prompts = max(args.prompts, round(args.prompts * sum(FLEETS[name])))
            timed = timed_steps(name, args.steps, flags | {"prompts_per_step": prompts}, more)
            for line in timed:
                group_tokens = prompt_tokens + runs.GROUP_SIZE * line["completion_tokens"]
                tokens[name] += prompts * group_tokens
                seconds[name] += line["step_seconds"]
            each = " ".join(f"{line['step_seconds']:.1f}" for line in timed)
            print(f"{name:10}{prompts} prompts in steps of {each} s", flush=True)
            if name == "link":
                report_traffic(timed)

    speeds = {name: tokens[name] / seconds[name] for name in args.only}
    for name, speed in speeds.items():
        print(f"{name:10}{speed:6.1f} tokens/s")
    if {"one", "pair"} <= speeds.keys():
        print(f"Two ranks do {speeds['pair'] / speeds['one']:.2f} times the work of one.")
    if {"one", "slow", "slow-pair"} <= speeds.keys():
        share = speeds["slow-pair"] / (speeds["one"] + speeds["slow"])
        print(f"With one slowed, the pair reaches {share:.0%} of the sum of their lone speeds.")
    if {"pair", "link"} <= speeds.keys():
        print(f"The slow link takes {1 - speeds['link'] / speeds['pair']:.1%} of the run's time.")


if __name__ == "__main__":
    main()
