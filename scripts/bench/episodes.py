"""Multi-turn GRPO beside TRL's GRPOTrainer: steps per second, peak memory, and slow tools.

    python scripts/bench/episodes.py [--data TLDR_FOLDER]

Each contender runs alone, in a process of its own, on all cores and on the same work: one prompt a
step, 8 episodes of three turns with a tool call between them, float32, and LoRA of rank 8 on every
linear layer. The first step is not timed. The prompt is one short question, or with --data that of
`grpo.py`. TRL then learns in two micro-batches, since one would take it some 20 GB.

Ours run again with a tool that begins to sleep for a second. The rewards then tie, so that a step
only samples: the time of its gradient varies by more than the tool adds.

The model has SmolLM2-135M's shape and vocabulary, and Qwen3's template, whose calls TRL can parse.
Its weights are set so that a turn is always 24 words by chance and a call. So every episode has the
same length, on both sides.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import grpo_runs as runs
from grpo_runs import GROUP_SIZE, Child

CONTENDERS = ("trl", "torch", "mlx")
WORDS, CHOICES, ROUNDS, MAX_TOKENS = 24, 8, 2, 256
QUESTION = [{"role": "user", "content": "Ana has 613 shells and finds 278 more. How many has she?"}]
CALL = {"name": "add", "arguments": {"a": 613, "b": 278}}
QUICK_CALLS = "QUICK_CALLS"  # A variable: after so many calls, the tool sleeps.

_calls = itertools.count()


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    if next(_calls) >= float(os.environ.get(QUICK_CALLS, "inf")):
        time.sleep(1)
    return a + b


def tie(completions: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(completions)


def save_model(like: str, folder: Path) -> None:
    """A token's embedding says where in a turn it stands, and the head gives the next place's."""
    import torch
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(like)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    tokenizer.add_tokens([f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"])
    config = transformers.AutoConfig.from_pretrained(
        like, vocab_size=len(tokenizer), tie_word_embeddings=False, initializer_range=0.02
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    words = (i for i in itertools.count(1000) if tokenizer.decode([i]).strip().isalpha())
    places = [
        tokenizer.encode("\n"),
        *(list(itertools.islice(words, CHOICES)) for _ in range(WORDS)),
        [len(tokenizer) - 1],
        [tokenizer.eos_token_id],
    ]
    with torch.no_grad():
        for tokens, following in itertools.pairwise(places):
            code = torch.randn(config.hidden_size).sign()
            model.get_input_embeddings().weight[tokens] = 8 * code
            model.get_output_embeddings().weight[following] += 40 * code / config.hidden_size
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def prompt_of(args: argparse.Namespace) -> list[dict[str, str]]:
    return runs.chat(runs.median_prompt(args.data)) if args.data else QUESTION


def train_with_trl(args: argparse.Namespace, model: str, folder: Path) -> None:
    from mlxcluster.backends.torch import peer

    micro_batches = 2 if args.data else 1
    options = {
        "output_dir": str(folder),
        "max_steps": args.steps,
        "per_device_train_batch_size": GROUP_SIZE // micro_batches,
        "gradient_accumulation_steps": micro_batches,
        "num_generations": GROUP_SIZE,
        "max_completion_length": MAX_TOKENS,
        "max_tool_calling_iterations": ROUNDS,
        "learning_rate": runs.LR,
        "gradient_checkpointing": False,
    }
    reward = "mlxcluster.doctor.harness:reward"
    prompts = [prompt_of(args)] * args.steps
    records = peer.grpo(model, "cpu", "float32", prompts, reward, options, [add])
    runs.write_metrics(folder, records)


def train(args: argparse.Namespace, backend: str, top: Path, out: Path, **more: Any) -> list[str]:
    return runs.train(
        model=top / "model",
        data=runs.write_prompts(top / "prompt.jsonl", [prompt_of(args)]),
        tools=f"{__file__}:add",
        max_tool_calling_iterations=ROUNDS,
        max_tokens=MAX_TOKENS,
        prompts_per_step=1,
        backend=backend,
        out=out,
        **runs.STEADY | {"steps": args.steps} | more,
    )


def added_by_sleeping_s(args: argparse.Namespace, backend: str, top: Path) -> float:
    out, steps = top / f"{backend}-sleeping", args.steps
    command = train(args, backend, top, out, steps=2 * steps + 1, reward=f"{__file__}:tie")
    Child(command, {QUICK_CALLS: (steps + 1) * GROUP_SIZE * ROUNDS}).wait()
    _, *seconds = (line["step_seconds"] for line in runs.metrics(out))
    return float(statistics.mean(seconds[steps:]) - statistics.mean(seconds[:steps]))


def compare(args: argparse.Namespace, top: Path) -> None:
    child = [sys.executable, __file__, *sys.argv[1:], "--child"]
    Child([*child, "model", str(top)]).wait()
    table = runs.Comparison(args.only[0])
    for contender in args.only:
        out, is_ours = top / contender, contender != "trl"
        command = train(args, contender, top, out) if is_ours else [*child, "trl", str(top)]
        gigabytes, remark = Child(command).wait(), ""
        if (tokens := runs.mean_of(out, "completion_tokens")) != (WORDS + 2) * (ROUNDS + 1):
            sys.exit(f"{contender}'s episodes have {tokens} tokens, so it did other work.")
        if is_ours:
            more_s = added_by_sleeping_s(args, contender, top)
            remark = f"{more_s:+.2f} s a step when {ROUNDS} turns wait a second"
        table.add(contender, out, gigabytes, remark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=runs.MODEL, help="gives the shape and the vocabulary")
    parser.add_argument("--data", help="its prompt of median length is taken")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("pass at least 2 --steps")
    if not args.child:
        with tempfile.TemporaryDirectory() as name:
            return compare(args, Path(name))
    job, top = args.child[0], Path(args.child[1])
    if job == "model":
        return save_model(args.model, top / "model")
    return train_with_trl(args, str(top / "model"), top / "trl")


if __name__ == "__main__":
    main()
