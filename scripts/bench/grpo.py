"""GRPO beside TRL's GRPOTrainer: steps per second, peak memory, and the time to learn as much.

    python scripts/bench/grpo.py --data TLDR_FOLDER            speed and memory
    python scripts/bench/grpo.py --data TLDR_FOLDER --learn    time to TRL's held-out reward
    python scripts/bench/grpo.py --data TLDR_FOLDER --phases   each phase against the machine
    python scripts/bench/grpo.py --data TLDR_FOLDER --gemma3   a model that has no CPU decoder

Each contender runs alone, in a process of its own, on all cores and on the same work: one prompt
a step, 8 completions of at most 64 tokens, float32, and LoRA of rank 8 on every linear layer.
For speed, that is the data's prompt of median length, and the first step is not timed. TRL needs
about 13 GB of memory.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import grpo_runs as runs
from grpo_runs import GROUP_SIZE, MAX_TOKENS, Child

CONTENDERS = ("trl", "trl-checkpointing", "torch", "mlx")
TARGET_TOKENS = 24
LEARNING = {"reward": "length", "target_tokens": TARGET_TOKENS, "lr": 5e-4}


def length(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-abs(len(ids) - TARGET_TOKENS) / TARGET_TOKENS for ids in completion_ids]


def train_with_trl(args: argparse.Namespace, contender: str, folder: Path) -> None:
    from mlxcluster.backends.torch import peer

    rows = (folder / "prompts.jsonl").read_text(encoding="utf-8").splitlines()
    prompts = [json.loads(row)["prompt"] for row in rows]
    options = {
        "output_dir": str(folder / "adapter"),
        "max_steps": args.steps,
        "per_device_train_batch_size": GROUP_SIZE,
        "num_generations": GROUP_SIZE,
        "max_completion_length": MAX_TOKENS,
        "learning_rate": LEARNING["lr"] if args.learn else runs.LR,
        "gradient_checkpointing": contender == "trl-checkpointing",
    }
    reward = "__main__:length" if args.learn else "mlxcluster.doctor.harness:reward"
    records = peer.grpo(args.model, "cpu", "float32", prompts, reward, options)
    runs.write_metrics(folder, records)


def trl(args: argparse.Namespace, contender: str, folder: Path, prompts: list[Any]) -> Child:
    runs.write_prompts(folder / "prompts.jsonl", [runs.chat(prompt) for prompt in prompts])
    flags = [f"--steps={args.steps}", f"--model={args.model}", *["--learn"] * args.learn]
    return Child([sys.executable, __file__, *flags, "--child", contender, str(folder)])


def random_gemma3(tokenizer_of: str, folder: Path) -> str:
    """With the blocks of Gemma 3 270M, and the other model's vocabulary."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_of)
    ids = {f"{x}_token_id": getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")}
    config = transformers.Gemma3TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=640,
        intermediate_size=2048,
        num_hidden_layers=18,
        num_attention_heads=4,
        num_key_value_heads=1,
        sliding_window=512,
        **ids,
    )
    torch.manual_seed(0)
    transformers.Gemma3ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def compare_speed(args: argparse.Namespace, top: Path) -> None:
    prompt = runs.median_prompt(args.data)
    data = runs.write_prompts(top / "prompt.jsonl", [runs.chat(prompt)])
    table = runs.Comparison(args.only[0])
    for contender in args.only:
        (folder := top / contender).mkdir()
        if contender.startswith("trl"):
            gigabytes = trl(args, contender, folder, [prompt] * args.steps).wait()
        else:
            flags = {"model": args.model, "backend": contender, "steps": args.steps, **runs.STEADY}
            gigabytes = Child(runs.train(data=data, prompts_per_step=1, out=folder, **flags)).wait()
        tokens = runs.mean_of(folder, "completion_tokens")
        table.add(contender, folder, gigabytes, f"{tokens:.1f} tokens a completion")


def compare_learning(args: argparse.Namespace, top: Path) -> None:
    """All see the same prompts in the same order, and our validation judges all, with the same
    noise. Only training is timed. We get twice TRL's steps, and validate four times."""
    from applications.grpo.plan import plan
    from applications.grpo.settings import GrpoSettings
    from mlxcluster.algorithms.nodes import measure, node_probe
    from mlxcluster.arrays import load_backend
    from mlxcluster.collectives import Group
    from mlxcluster.data import DataSettings, load_dataset
    from mlxcluster.training import sampler

    shared = {"data": args.data, "task": "summarize", "val_examples": args.val_examples, **LEARNING}
    train = load_dataset(DataSettings(data=args.data)).train
    prompts = [train[i].prompt for _, i in sampler.draws(0, len(train), 0, args.steps)]
    (folder := top / "trl").mkdir()
    trl(args, "trl", folder, prompts).wait()
    trl_s = sum(line["step_seconds"] for line in runs.metrics(folder))

    given = shared | {"model": str(folder / "adapter"), "reward": ("length",)}
    planned = plan(GrpoSettings(max_tokens=MAX_TOKENS, **given))
    judge, alone = planned.build(xp := load_backend("torch", "cpu"), "float32"), Group()
    judge.load(planned.layout("float32", node_probe(alone, xp, measure(xp)), lambda: judge), alone)
    records = judge.score(dict(judge.initial_params), range(planned.validation_examples))
    goal = statistics.fmean(line["reward"] for [line] in records)
    print(
        f"trl: held-out reward {goal:+.3f} after {args.steps} steps and {trl_s:.0f} s", flush=True
    )

    for contender in (name for name in args.only if not name.startswith("trl")):
        flags = {"model": args.model, "backend": contender, "out": (folder := top / contender)}
        flags |= {"steps": 2 * args.steps, "val_steps": max(1, args.steps // 2), **shared}
        Child(runs.train(prompts_per_step=1, **flags)).wait()
        seconds = [line["step_seconds"] for line in runs.metrics(folder)]
        for line in runs.metrics(folder, "val_reward"):
            spent_s, reward = sum(seconds[: line["step"]]), line["val_reward"]
            text = f"{contender}: {reward:+.3f} after {line['step']} steps and {spent_s:.0f} s"
            print(text + f", reached in {spent_s / trl_s:.2f} of TRL's time" * (reward >= goal))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="prompts, in any form that `mlxcluster train` reads")
    parser.add_argument("--model", default=runs.MODEL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--learn", action="store_true")
    parser.add_argument("--val-examples", type=int, default=16, help="for --learn")
    parser.add_argument("--phases", action="store_true")
    parser.add_argument("--gemma3", action="store_true", help="a random one, in place of --model")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return train_with_trl(args, args.child[0], Path(args.child[1]))
    if not args.data or args.steps < 2:
        parser.error("pass --data, and at least 2 --steps")
    if args.phases:
        for backend in (name for name in args.only if not name.startswith("trl")):
            script = Path(__file__).with_name("grpo_phases.py")
            subprocess.run([sys.executable, script, backend, args.model, args.data], check=True)
        return None
    with tempfile.TemporaryDirectory() as name:
        if args.gemma3:
            args.model = random_gemma3(args.model, Path(name, "gemma3"))
        return (compare_learning if args.learn else compare_speed)(args, Path(name))


if __name__ == "__main__":
    main()
