"""Train a recipe on a mixed fleet, and measure it against its base model on held-out rows.

    python scripts/bench/grpo_results.py arithmetic --out results/arithmetic
    python scripts/bench/grpo_results.py summaries --out results/summaries --data TLDR_FOLDER

Other flags go to `mlxcluster train`. It writes `report.md`, with the command, the curve, the
intervals and the first test rows, whatever came of it. The last checkpoint is the one measured.
The same command goes on where it was stopped.
"""

import argparse
import json
import shlex
import subprocess
from pathlib import Path
from statistics import fmean
from typing import Any

import grpo_runs as runs

# The recipe, the evaluator with its flags, and the metric that decides. The limits are far above
# those of training, so that the base model loses little by being cut off.
TASKS = {
    "arithmetic": ("arithmetic", ["gsm8k", "--max-tokens=192"], "accuracy"),
    "summaries": ("staged-summaries", ["summarization", "--no-judge", "--max-tokens=96"], "rougeL"),
}
SAMPLES = 3


def call(*words: str, **flags: Any) -> None:
    subprocess.run(runs.command(*words, **flags), check=True)


def read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def report(out: Path, training: list[str], metric: str) -> str:
    comparison = read(out / "comparison/comparison.json")
    found, rows = (
        comparison["metrics"],
        [read(out / x / "rollouts.json") for x in ("base", "trained")],
    )
    verdict = "significantly higher" if found[metric]["significant"] else "not significantly higher"
    lines = [
        f"```sh\nmlxcluster {shlex.join(training)}\n```\n",
        f"On {len(rows[0])} held-out rows, {metric} is **{verdict}**.\n",
        "| | Base | Trained | Difference | 95% interval | Adjusted p |\n|---|---|---|---|---|---|",
    ]
    for name, x in found.items():
        cells = [f"{x[key]:.3f}" for key in ("baseline", "candidate", "difference")]
        cells += ["{:+.3f} to {:+.3f}".format(*x["interval"]), f"{x['p_adjusted']:.2g}"]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    tokens = [f"{fmean(row['scores']['tokens'] for row in each):.1f}" for each in rows]
    lines += [f"| tokens | {' | '.join(tokens)} | | | |\n", "![The run's curves](curves.png)\n"]
    for before, after in list(zip(*rows, strict=True))[:SAMPLES]:
        texts = {"Prompt": before["document"][:400], "Reference": before["reference"]}
        texts |= {"Base": before["generated"], "Trained": after["generated"]}
        lines += [*(f"    {label}: {json.dumps(text)}" for label, text in texts.items()), ""]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--local", default="mlx,torch")
    parser.add_argument("--num-examples", type=int, default=-1, help="test rows; by default all")
    args, more = parser.parse_known_args()
    (recipe, evaluator, metric), out, run = TASKS[args.task], args.out, args.out / "run"
    if (out / "report.md").exists() and not run.exists():
        parser.error(f"{out / 'report.md'} would be overwritten. Pass a new --out.")

    training = ["train", "--config", recipe, "--local", args.local, *more]
    call(*training, *(["-r", str(run)] if (run / "latest").exists() else []), out=run)
    for name, flags in {"base": ["--base-model-only"], "trained": []}.items():
        given = {"checkpoint_dir": run, "num_examples": args.num_examples, "local": args.local}
        call("eval", *evaluator, *flags, out=out / name, **given)
    pair = {"baseline_run": out / "base", "candidate_run": out / "trained"}
    call("eval", "compare", out=out / "comparison", **pair)
    call("plot", str(run), "--metric=reward", "--metric=completion_tokens", out=out / "curves.png")
    (out / "report.md").write_text(text := report(out, training, metric), encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
