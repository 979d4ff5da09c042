"""Distill a teacher on arithmetic, beside GRPO for the same CPU time, and test both.

    python scripts/bench/distill_result.py --out results/distill

Each run is stopped once its processes have used --cpu-seconds, which includes starting and loading
the teacher. The last steps that ended within half and within all of that time are tested. GRPO has
its own recipe, with the same system prompt. It writes `report.md`, whatever came of it. The same
command skips the runs and tests that are done.
"""

import argparse
import contextlib
import json
import shutil
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import grpo_runs as runs
import psutil
from grpo_results import call, read

from applications.distill import APPLICATION
from evaluation.intervals import interval, paired_test
from mlxcluster.settings import read_yaml
from mlxcluster.training.checkpoints import saved_steps
from mlxcluster.training.run_folder import METRICS, RunFolder
from mlxcluster.tui import figures

RECIPE = "distill-arithmetic"
TEST_TOKENS, POLL_S = 64, 0.2
SETTINGS = read_yaml(APPLICATION.recipes / f"{RECIPE}.yaml")
METHODS = {
    "distillation": {"config": RECIPE, "teacher_on": 1},
    "GRPO": {
        "config": "arithmetic",
        "system_prompt": SETTINGS["system_prompt"],
        "no_keep_best": True,
    },
}


def train(out: Path, method: str, local: str, cpu_seconds: float) -> dict[int, float]:
    """The CPU seconds at the end of each step."""
    run, journal = out / method, out / f"{method}.json"
    if not journal.exists():
        shutil.rmtree(run, ignore_errors=True)  # Its time is not known.
        every_step = {"steps": 10**6, "checkpoint_steps": 1, "keep_checkpoints": 0}
        flags = METHODS[method] | every_step | {"val_examples": 0, "local": local, "out": run}
        process, ends = psutil.Popen(runs.command("train", **flags)), dict[int, float]()
        while (used := _cpu_seconds(process)) < cpu_seconds:
            if process.poll() is not None:
                raise SystemExit(f"{method} ended early.")
            ends = dict.fromkeys(saved_steps(run), used) | ends
            time.sleep(POLL_S)
        process.terminate()
        process.wait()
        journal.write_text(json.dumps(ends), encoding="utf-8")
    return {int(step): x for step, x in read(journal).items()}


def _cpu_seconds(process: psutil.Process) -> float:
    total = 0.0
    for each in [process, *process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])  # With the children that have ended.
    return total


def test(out: Path, examples: int, checkpoint: Path, *flags: str) -> list[dict[str, Any]]:
    if not (out / "rollouts.json").exists():
        given = {"checkpoint_dir": checkpoint, "num_examples": examples, "max_tokens": TEST_TOKENS}
        call("eval", "gsm8k", *flags, backend="torch", out=out, **given)
    return read(out / "rollouts.json")


def correct(rows: list[dict[str, Any]]) -> list[bool]:
    return [row["scores"]["accuracy"] for row in rows]


def change(before: list[dict[str, Any]], after: list[dict[str, Any]]) -> str:
    found = paired_test(correct(before), correct(after), two_sided=True, alpha=0.05)
    low, high = (100 * x for x in found.interval or (0, 0))
    return f"{100 * found.difference:+.1f} ({low:.1f} to {high:.1f}), p = {found.p_value:.2g}"


Point = tuple[int, float, list[dict[str, Any]]]  # A step, its CPU seconds, and its tested rows.


def report(base: Point, curves: dict[str, list[Point]]) -> str:
    lines = [
        f"| {len(base[2])} test problems | Steps | CPU s | Accuracy | Change, in points | Tokens | "
        "Cut off |\n|---|---|---|---|---|---|---|"
    ]
    named = [(method, point) for method, points in curves.items() for point in points]
    for name, (step, seconds, rows) in [("base", base), *named]:
        low, high = interval(correct(rows)) or (0, 1)
        cells = [
            name,
            step,
            round(seconds),
            f"{fmean(correct(rows)):.0%} ({low:.0%} to {high:.0%})",
        ]
        cells += [change(base[2], rows) if step else ""]
        cells += [f"{fmean(row['scores']['tokens'] for row in rows):.1f}"]
        cells += [sum(row["truncated"] for row in rows)]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    gap = change(curves["GRPO"][-1][2], curves["distillation"][-1][2])
    lines += [f"\nDistillation less GRPO: {gap}.\n", "![Accuracy over CPU time](curves.png)\n"]
    return "\n".join(lines)


def draw(base: Point, curves: dict[str, list[Point]], distilled: Path, path: Path) -> None:
    figure, (accuracy, kl) = figures.grid(2, 2, (4.5, 3))
    for (method, points), colour in zip(
        curves.items(), (figures.BLUE, figures.ORANGE), strict=True
    ):
        seconds = [x for _, x, _ in (base, *points)]
        scores = [correct(rows) for _, _, rows in (base, *points)]
        accuracy.plot(seconds, [*map(fmean, scores)], "o-", color=colour, label=method)
        lows, highs = zip(*(interval(x) or (0, 1) for x in scores), strict=True)
        accuracy.fill_between(seconds, lows, highs, color=colour, alpha=0.15, linewidth=0)
    accuracy.set(title="Test accuracy, with 95% intervals", xlabel="CPU seconds")
    accuracy.legend(frameon=False)
    lines = [
        x for x in RunFolder(distilled).read(METRICS) if x["step"] <= curves["distillation"][-1][0]
    ]
    kl.plot([x["step"] for x in lines], [x["kl"] for x in lines], color=figures.BLUE)
    kl.set(title="KL to the teacher, in nats a token", xlabel="step")
    figures.save(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--local", default="mlx,torch", help="rank 1 holds the teacher")
    parser.add_argument("--cpu-seconds", type=float, default=300, help="for each method")
    parser.add_argument("--num-examples", type=int, default=100, help="test rows; -1 for all")
    args = parser.parse_args()
    out, curves = args.out, dict[str, list[Point]]()
    if out.exists() and not (out / "distillation").exists():
        parser.error(f"{out} holds no run of this script. Pass a new --out.")
    ends = {method: train(out, method, args.local, args.cpu_seconds) for method in METHODS}
    for method, seconds in ends.items():
        if not seconds:
            parser.error(f"{method} took no step. Pass more --cpu-seconds, and a new --out.")
        halfway = max((x for x in seconds if seconds[x] <= args.cpu_seconds / 2), default=1)
        saved = saved_steps(out / method)
        curves[method] = [
            (step, seconds[step], test(out / f"{method}-{step}", args.num_examples, saved[step]))
            for step in sorted({halfway, max(seconds)})
        ]
    base = 0, 0.0, test(out / "base", args.num_examples, out / "GRPO", "--base-model-only")
    draw(base, curves, out / "distillation", out / "curves.png")
    (out / "report.md").write_text(text := report(base, curves), encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
