"""DPO beside TRL's DPOTrainer: steps per second and peak memory.

    python scripts/bench/dpo.py --data TLDR_FOLDER

Each contender runs alone, in a process of its own, on all cores and on the same pairs: the posts of
median length, each with its own summary as chosen and the next post's as rejected. All use float32,
the sigmoid loss and LoRA of rank 8 on every linear layer. No pair comes twice, so each step scores
the reference too. The first step is not timed. `trl-checkpointing` is TRL's default.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import grpo_runs as runs

from mlxcluster.data import DataSettings, load_dataset

CONTENDERS = ("trl", "trl-checkpointing", "torch", "mlx")
LR = 1e-5


def median_pairs(data: str, count: int) -> list[dict[str, Any]]:
    posts = sorted(load_dataset(DataSettings(data=data)).train, key=lambda x: len(x.prompt))
    posts = posts[(len(posts) - count) // 2 :][: count + 1]
    answers = [[{"role": "assistant", "content": (x.reference or "").strip()}] for x in posts]
    return [
        {"prompt": runs.chat(posts[i].prompt), "chosen": answers[i], "rejected": answers[i + 1]}
        for i in range(count)
    ]


def train_with_trl(args: argparse.Namespace, contender: str, folder: Path) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import DPOConfig, DPOTrainer

    from mlxcluster.backends.torch.peer import LORA, StepTimer

    timer = StepTimer("cpu")
    config = DPOConfig(
        str(folder),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=LR,
        lr_scheduler_type="constant",
        gradient_checkpointing=contender == "trl-checkpointing",
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    rows = (folder.parent / "pairs/train.jsonl").read_text(encoding="utf-8").splitlines()
    DPOTrainer(
        args.model,
        args=config,
        train_dataset=Dataset.from_list([json.loads(row) for row in rows]),
        peft_config=LoraConfig(**LORA),
        callbacks=[timer],
    ).train()
    runs.write_metrics(folder, timer.records)


def compare(args: argparse.Namespace, top: Path) -> None:
    (data := top / "pairs").mkdir()
    pairs = median_pairs(args.data, args.steps * args.batch_size)
    (data / "train.jsonl").write_text("".join(json.dumps(x) + "\n" for x in pairs), "utf-8")
    (data / "test.jsonl").touch()  # Or a lone table would be split.
    flags = {"model": args.model, "steps": args.steps, "batch_size": args.batch_size}
    ours = {"algo": "dpo", "data": data, "lr": LR, "val_examples": 0, "dtype": "fp32"}
    table = runs.Comparison(args.only[0])
    for contender in args.only:
        (folder := top / contender).mkdir()
        if contender.startswith("trl"):
            words = [sys.executable, __file__, *runs.harness.flags(**flags)]
            words += ["--child", contender, str(folder)]
        else:
            place = {"backend": contender, "device": "cpu", "out": folder}
            words = runs.command("train", **flags, **ours, **place)
        table.add(contender, folder, runs.Child(words).wait())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="posts with summaries, in a form that `train` reads")
    parser.add_argument("--model", default=runs.MODEL)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=4, help="pairs in a step")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return train_with_trl(args, args.child[0], Path(args.child[1]))
    if not args.data or args.steps < 2:
        parser.error("pass --data, and at least 2 --steps")
    with tempfile.TemporaryDirectory() as name:
        return compare(args, Path(name))


if __name__ == "__main__":
    main()
