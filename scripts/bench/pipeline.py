"""GRPO on a 4-bit model that is split over ranks: each process's memory, and the speed.

    python scripts/bench/pipeline.py memory --ranks mlx,torch,mlx
    sudo python scripts/bench/pipeline.py speed --backend torch

Linux only. The prompts are the generated word problems, of about 60 tokens with their template.
`memory` trains on three ranks and exports, and sets each process's peak beside the dry run's
forecast. `speed` gives each rank one core, and every fleet the same steps of four prompts. Its slow
link is a veth pair between two network namespaces, which needs root.
"""

import argparse
import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpo_runs as runs
from collectives import shaped_link

from mlxcluster.units import parse_size

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WORK = {"task": "arithmetic", "max_tokens": 32, **runs.STEADY}
# Quantizing changes the completions. These are all cut off at one length, so the work is equal.
CUT_OFF = {"system_prompt": "Explain your reasoning step by step, at length.", "max_tokens": 12}
LINK = "100mbit"
# The stages, their link, and the bits of their weights.
FLEETS = {
    "one": (1, None, 4),
    "unquantized": (1, None, "none"),
    "two": (2, None, 4),
    "link": (2, LINK, 4),
}


def train(
    backends: Sequence[str], *, link: str | None = None, pinned: bool = False, **flags: Any
) -> list[float]:
    """On ranks with a thread each. Gives their peak gigabytes."""
    variables = runs.by_hand(len(backends), shaped=bool(link))
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(shaped_link(link, burst="16kb")) if link else None
        cores, ranks = sorted(os.sched_getaffinity(0)), []
        for rank, backend in enumerate(backends):
            prefix = [*hosts[rank]] if hosts else []
            prefix += ["taskset", "--cpu-list", str(cores[rank])] if pinned else []
            words = runs.train(backend=backend, parallel="pipeline", **WORK | flags)
            ranks.append(runs.Child([*prefix, *words], variables | {"RANK": rank}))
            stack.callback(ranks[-1].process.kill)
        return [rank.wait() for rank in ranks]


def forecast(ranks: str, **flags: Any) -> list[float]:
    words = runs.train(local=ranks, parallel="pipeline", dry_run=True, **WORK | flags)
    table = subprocess.check_output(words, text=True, env=os.environ | {"COLUMNS": "200"})
    needs = re.findall(r"^ rank \d.*? ([\d.]+ [MG]B)", table, re.MULTILINE)
    return [parse_size(need, "the forecast") / 1e9 for need in needs]


def memory(args: argparse.Namespace, top: Path) -> None:
    backends = args.ranks.split(",")
    for limit in args.limits:
        flags = {"model": args.model, "quantize": 4, "steps": args.steps, "out": top / limit}
        flags |= {} if limit == "none" else {"max_memory": limit}
        needs, peaks = forecast(args.ranks, **flags), train(backends, **flags)
        seconds = runs.metrics(top / limit)[-1]["step_seconds"]
        print(f"--max-memory {limit}: {seconds:.0f} s a step")
        for backend, peak, need in zip(backends, peaks, needs, strict=True):
            print(f"  {backend:5} {peak:.2f} GB, forecast {need:.2f} ({need / peak - 1:+.0%})")
    export = runs.command("export", str(top / limit), quantize=4, out=top / "exported")
    print(f"export: {runs.Child(export).wait():.2f} GB")


def speed(args: argparse.Namespace, top: Path) -> None:
    speeds = {}
    for name in args.only:
        stages, link, bits = FLEETS[name]
        flags = {"model": args.model, "quantize": bits, "steps": args.steps, "out": top / name}
        flags |= CUT_OFF if args.cut_off else {}
        train([args.backend] * stages, link=link, pinned=True, prompts_per_step=4, **flags)
        lines = runs.metrics(top / name)
        seconds = sum(line["step_seconds"] for line in lines)
        tokens = sum(4 * runs.GROUP_SIZE * line["completion_tokens"] for line in lines)
        speeds[name] = tokens / seconds
        ratio = f", {speeds[name] / speeds['one']:.2f}x one 4-bit rank" if "one" in speeds else ""
        each = f"{seconds / len(lines):.1f} s and {tokens / len(lines):.0f} tokens a step"
        print(f"{name}: {each}, {speeds[name]:.2f} a second{ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["memory", "speed"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--ranks", default="mlx,torch,mlx", help="for memory")
    parser.add_argument("--limits", nargs="+", default=["1200MB", "none"], help="for memory")
    parser.add_argument("--backend", default="torch", help="for speed")
    parser.add_argument("--cut-off", action="store_true", help="for speed")
    parser.add_argument("--only", nargs="+", choices=FLEETS, default=list(FLEETS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"memory": memory, "speed": speed}[args.what](args, Path(folder))


if __name__ == "__main__":
    main()
