"""Train DPO on a mixed fleet, and report its preference accuracy on held-out pairs.

    python scripts/bench/dpo_result.py --data openai/gsm8k:main --out results/dpo

A pair is a GSM8K problem with the first step of its solution as chosen. The rejected answer is the
first step of a problem that is used nowhere else, with exactly as many tokens. So both answers have
the same writers and the same length, and only the prompt tells them apart. Short rows are taken, to
save time. Training pairs are of GSM8K's training split, and held-out ones of its test split.

Other flags go to `mlxcluster train`. It writes `report.md`, whatever came of it. The same command
goes on where it was stopped.
"""

import argparse
import itertools
import json
import random
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

import grpo_runs as runs

from evaluation.intervals import interval
from mlxcluster.data import DataSettings, Example, load_dataset
from mlxcluster.lm import Tokenizer, find_model
from mlxcluster.training.run_folder import VALIDATION, RunFolder

RECIPE = "first-steps"
MOST_PROMPT_TOKENS, STEP_TOKENS = 45, range(12, 25)


def make_pairs(examples: Iterable[Example], count: Callable[[str], int]) -> list[dict[str, str]]:
    problems = []
    for example in examples:
        first_line = (example.reference or "").partition("\n")[0]
        step = " " + re.sub(r"<<.*?>>", "", first_line).strip()  # Without calculator marks.
        if count(step) in STEP_TOKENS:
            problems.append((f"{example.prompt}\nAnswer:", step))
    random.Random(0).shuffle(problems)
    spare: dict[int, list[str]] = {tokens: [] for tokens in STEP_TOKENS}
    for prompt, step in problems:
        if count(prompt) > MOST_PROMPT_TOKENS:
            spare[count(step)].append(step)
    return [
        {"prompt": prompt, "chosen": step, "rejected": spare[count(step)].pop()}
        for prompt, step in problems
        if count(prompt) <= MOST_PROMPT_TOKENS and spare[count(step)]
    ]


def with_interval(values: list[bool]) -> str:
    low, high = interval(values) or (0, 1)
    return f"{fmean(values):.1%} ({low:.1%} to {high:.1%})"


def report(run: Path, training: list[str]) -> str:
    lines = [
        f"```sh\nmlxcluster {shlex.join(training)}\n```\n",
        "| Step | Pairs | Accuracy (95% interval) | Loss | Margin | Chosen is likelier | "
        "Lengths differ |\n|---|---|---|---|---|---|---|",
    ]
    for step, found in itertools.groupby(RunFolder(run).read(VALIDATION), lambda x: x["step"]):
        rows: list[Any] = list(found)
        cells = [
            step,
            len(rows),
            with_interval([x["accuracy"] == 1 for x in rows]) if step else "all tie",
            *(f"{fmean(x[name] for x in rows):.3f}" for name in ("loss", "margin")),
            with_interval([x["chosen_log_prob"] > x["rejected_log_prob"] for x in rows]),
            sum(x["chosen_tokens"] != x["rejected_tokens"] for x in rows),
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join([*lines, "\n![The run's curves](curves.png)\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--data", required=True, help="GSM8K")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--local", default="mlx,torch")
    args, more = parser.parse_known_args()
    run = args.out / "run"
    if args.out.exists() and not run.exists():
        parser.error(f"{args.out} holds no run of this script. Pass a new --out.")
    data, count = (
        load_dataset(DataSettings(data=args.data)),
        Tokenizer(find_model(runs.MODEL)).count,
    )
    (pairs := args.out / "pairs").mkdir(parents=True, exist_ok=True)
    for split, examples in (("train", data.train), ("test", data.test)):
        rows = (json.dumps(row) + "\n" for row in make_pairs(examples, count))
        (pairs / f"{split}.jsonl").write_text("".join(rows), encoding="utf-8")

    training = ["train", "--config", RECIPE, "--data", str(pairs), "--local", args.local, *more]
    resuming = ["-r", str(run)] if (run / "latest").exists() else []
    subprocess.run(runs.command(*training, *resuming, out=run), check=True)
    curves = [f"--metric={name}" for name in ("accuracy", "loss", "margin")]
    subprocess.run(runs.command("plot", str(run), *curves, out=args.out / "curves.png"), check=True)
    (args.out / "report.md").write_text(text := report(run, training), encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
