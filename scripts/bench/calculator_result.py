"""SmolLM2-135M learns to call a calculator: SFT on generated episodes, then GRPO, on a mixed fleet.

    python scripts/bench/calculator_result.py --out results/calculator

It writes `report.md`, with the curves and each stage's score on held-out problems, with and without
the tool, whatever came of it. The last checkpoints are the ones measured. The same command goes on
where it was stopped.
"""

import argparse
import json
from pathlib import Path

from grpo_results import call, read

from evaluation.tasks import TASKS
from mlxcluster.cluster.telemetry.turns import turns_of
from mlxcluster.training.checkpoints import saved_steps, trained_with

STAGES = {"base": "Base", "sft": "After SFT", "grpo": "After GRPO"}
WAYS = {
    "with": {"tools": "calculator", "max_tool_calling_iterations": 2},
    "without": {"tools": "none", "system_prompt": TASKS["arithmetic"].system_prompt},
}


def train(out: Path, stage: str, local: str, *more: str) -> None:
    steps = trained_with(out / stage).get("steps") if (out / stage / "latest").exists() else None
    if steps in saved_steps(out / stage):
        return
    resume = ["-r", str(out / stage)] if steps else []
    call("train", *more, *resume, config=f"calculator-{stage}", local=local, out=out / stage)


def evaluate(out: Path, stage: str, way: str, rows: int) -> None:
    """The base model gets the recipe's template too, since its own has no tools."""
    if not (out / f"{stage}-{way}/summary.json").exists():
        call(
            *("eval", "reward", *["--base-model-only"] * (stage == "base")),
            checkpoint_dir=out / ("sft" if stage == "base" else stage),
            data="calculator",
            reward="correct",
            max_tokens=96,
            num_examples=rows,
            out=out / f"{stage}-{way}",
            **WAYS[way],
        )


def report(out: Path) -> str:
    def score(stage: str, way: str) -> str:
        summary = read(out / f"{stage}-{way}/summary.json")
        low, high = summary["confidence_intervals"]["reward"]
        return f"{summary['means']['reward']:.1%} ({low:.1%} to {high:.1%})"

    rows = read(out / "grpo-with/rollouts.json")
    gain = read(out / "comparison/comparison.json")["metrics"]["reward"]
    lines = [f"| {len(rows)} problems | With the calculator | Without |", "|---|---|---|"]
    lines += [f"| {y} | {score(x, 'with')} | {score(x, 'without')} |" for x, y in STAGES.items()]
    lines += [
        "\nGRPO's gain over SFT is {:+.1%} ({:+.1%} to {:+.1%}), p = {:.2g}.\n".format(
            gain["difference"], *gain["interval"], gain["p_adjusted"]
        ),
        "![SFT's loss](sft.png)\n![GRPO's reward and calls](grpo.png)\n",
    ]
    for row in [rows[0], *[x for x in rows if not x["scores"]["reward"]][:3]]:
        lines.append(f"    {'right' if row['scores']['reward'] else 'wrong'}: {row['document']}")
        lines += [f"    {x['role']}: {json.dumps(x['text'])}" for x in turns_of(row["messages"])]
        lines.append("")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--local", default="mlx,torch")
    parser.add_argument("--num-examples", type=int, default=200, help="test rows, of 400")
    args = parser.parse_args()
    out = args.out
    if (out / "report.md").exists() and not (out / "sft").exists():
        parser.error(f"{out / 'report.md'} would be overwritten. Pass a new --out.")

    train(out, "sft", args.local)
    train(out, "grpo", args.local, f"--model={out / 'sft/latest'}")
    for way in WAYS:
        for stage in reversed(STAGES):
            evaluate(out, stage, way, args.num_examples)
    pair = {"baseline_run": out / "sft-with", "candidate_run": out / "grpo-with"}
    call("eval", "compare", out=out / "comparison", **pair)
    call("plot", str(out / "sft"), metric="loss", out=out / "sft.png")
    call("plot", str(out / "grpo"), "--metric=reward", metric="tool_calls", out=out / "grpo.png")
    (out / "report.md").write_text(text := report(out), encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
