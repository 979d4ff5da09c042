"""GRPO steps per second and peak memory: mlxcluster beside TRL's GRPOTrainer.

    python scripts/bench/grpo.py --data TLDR_FOLDER

Each contender runs alone, in a process of its own, on all cores and on the same work: the
data's prompt of median length, 8 completions of at most 64 tokens, float32, and LoRA of rank 8
on every linear layer. The reward never ties, so no backward pass can be skipped, and the
learning rate is too small to change the completions' lengths. The first step is not timed.
TRL needs about 13 GB of memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM_PROMPT = "Summarize the post in one sentence."
GROUP_SIZE, MAX_TOKENS, LR = 8, 64, 1e-7
CONTENDERS = ("trl", "trl-checkpointing", "torch", "mlx")


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 1009) for ids in completion_ids]


def train_with_trl(folder: Path, steps: int, checkpointing: bool) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Timer(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            self.seconds = time.perf_counter() - self.began

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if tokens := logs.get("completions/mean_length"):
                line = {"step_seconds": self.seconds, "completion_tokens": tokens}
                with (folder / "metrics.jsonl").open("a", encoding="utf-8") as file:
                    print(json.dumps(line), file=file)

    row = json.loads((folder / "prompt.jsonl").read_text(encoding="utf-8"))
    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        max_steps=steps,
        per_device_train_batch_size=GROUP_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        learning_rate=LR,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=checkpointing,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    GRPOTrainer(
        MODEL,
        reward,
        config,
        Dataset.from_list([row] * steps),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Timer()],
    ).train()


def command(contender: str, folder: Path, steps: int) -> list[str]:
    if contender.startswith("trl"):
        return [sys.executable, __file__, f"--steps={steps}", "--child", contender, str(folder)]
    flags = {
        "algo": "grpo",
        "model": MODEL,
        "data": folder / "prompt.jsonl",
        "reward": f"{__file__}:reward",
        "backend": contender,
        "device": "cpu",
        "dtype": "fp32",
        "steps": steps,
        "prompts-per-step": 1,
        "group-size": GROUP_SIZE,
        "max-tokens": MAX_TOKENS,
        "lr": LR,
        "val-examples": 0,
        "out": folder,
    }
    return [sys.executable, "-m", "mlxcluster", "train", *(f"--{k}={v}" for k, v in flags.items())]


def measure(contender: str, prompt: str, steps: int) -> tuple[float, float, float]:
    """Mean seconds a step, mean tokens a completion, and the peak resident gigabytes."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as output:
        folder = Path(name)
        chat = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": prompt}]
        (folder / "prompt.jsonl").write_text(json.dumps({"prompt": chat}), encoding="utf-8")
        child = subprocess.Popen(command(contender, folder, steps), stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            output.seek(0)
            sys.exit(f"{contender} failed:\n{output.read().decode()[-3000:]}")
        lines = (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    timed = [json.loads(line) for line in lines[1:]]
    return (
        statistics.mean(line["step_seconds"] for line in timed),
        statistics.mean(line["completion_tokens"] for line in timed),
        usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="prompts, in any form that `mlxcluster train` reads")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        train_with_trl(Path(args.child[1]), args.steps, args.child[0] == "trl-checkpointing")
        return
    if not args.data or args.steps < 2:
        parser.error("pass --data, and at least 2 --steps")

    from mlxcluster.data import DataSettings, load_dataset

    prompts = sorted((e.prompt for e in load_dataset(DataSettings(data=args.data)).train), key=len)
    print(f"{'':18}  s/step  tokens  peak GB  steps/s and memory, against {args.only[0]}")
    first = None
    for contender in args.only:
        seconds, tokens, gigabytes = measure(contender, prompts[len(prompts) // 2], args.steps)
        first = first or (seconds, gigabytes)
        ratios = f"{first[0] / seconds:6.2f}x {gigabytes / first[1]:6.2f}x"
        print(
            f"{contender:18}  {seconds:6.1f}  {tokens:6.1f}  {gigabytes:7.2f}  {ratios}", flush=True
        )


if __name__ == "__main__":
    main()
