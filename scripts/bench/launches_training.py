"""The training rows of `launches.py`.

Each side runs its own training loop on the same rows, with LoRA on every linear layer of every
block, AdamW and no recomputation. A step is counted from when its tokens are at hand, since the
peers tokenize their data only once.
"""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from counting import Counts, Row, mlx_counts, torch_counts
from rich.console import Console

from mlxcluster.arrays import load_backend
from mlxcluster.cli.train_arguments import parse_train_arguments
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.collectives import Group
from mlxcluster.training.driver import train
from mlxcluster.tui.progress import Progress

RANK, STEPS, TIMED_STEPS, PROMPTS, GROUP, NEW_TOKENS = 8, 2, 8, 4, 8, 3
# A character is a token.
ROWS = [{"prompt": "Post " * (4 + 3 * i), "completion": "Yes. " * (12 - i)} for i in range(8)]
SFT = f"--algo sft --batch-size {len(ROWS)}"
GRPO = f"--algo grpo --prompts-per-step {PROMPTS} --group-size {GROUP} --max-tokens {NEW_TOKENS}"


class Steps:
    """The counts and the seconds in Python of each step."""

    def __init__(self, counts: Counts) -> None:
        self._counts, self._began = counts, time.thread_time()
        self.counts: list[Counts] = []
        self.python_s: list[float] = []

    def begin(self) -> None:
        self._counts.take()
        self._began = time.thread_time()

    def end(self) -> None:
        self.counts.append(taken := self._counts.take())
        self.python_s.append(time.thread_time() - self._began - taken.evaluating_s)
        self.begin()


def mlx(folder: Path) -> Iterator[Row]:
    with mlx_counts(training=True) as counts:
        ours, peer = _ours(folder, "mlx", SFT, counts, TIMED_STEPS), _mlx_lm(folder, counts)
    python_s = min(ours.python_s[1:]), min(peer.python_s[1:])
    yield Row("An SFT step of 8", ours.counts[-1], peer.counts[-1], python_s=python_s)


def torch(folder: Path) -> Iterator[Row]:
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    with torch_counts() as counts:
        ours = _ours(folder, "torch", SFT, counts, STEPS)
        peer = _trl(folder, counts, SFTTrainer, SFTConfig)
    yield Row("An SFT step of 8", ours.counts[-1], peer.counts[-1])

    class Learning(GRPOTrainer):  # type: ignore[misc]
        def __init__(self, **given: Any) -> None:
            super().__init__(reward_funcs=variety, **given)

        def _generate_and_score_completions(self, inputs: Any) -> Any:
            scored = super()._generate_and_score_completions(inputs)
            counts.take()
            return scored

    batch = {"gradient_accumulation_steps": PROMPTS, "max_completion_length": NEW_TOKENS}
    with torch_counts() as counts:
        ours = _ours(folder, "torch", f"{GRPO} --reward {__file__}:variety", counts, STEPS)
        peer = _trl(folder, counts, Learning, GRPOConfig, num_generations=GROUP, **batch)
    yield Row("GRPO's learning from 4 x 8 rollouts", ours.counts[-1], peer.counts[-1])


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that is never tied, since a tied group would need no backward pass here."""
    return [float(sum(ids)) for ids in completion_ids]


def _ours(folder: Path, backend: str, flags: str, counts: Counts, count: int) -> Steps:
    steps = Steps(counts)

    class Display(Progress):
        def phase(self, what: str) -> None:
            if what == "learning":
                steps.begin()

        def metrics(self, line: Any) -> None:
            super().metrics(line)
            steps.end()

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "rows.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in ROWS), encoding="utf-8")
        flags_and_paths = [
            *f"{flags} --steps {count} --lora-rank {RANK} --dtype bf16 --val-examples 0".split(),
            *("--model", str(folder), "--data", str(data), "--out", f"{scratch}/run"),
        ]
        given, display = (
            parse_train_arguments(flags_and_paths),
            Display(Console(file=io.StringIO())),
        )
        voice: Any = SimpleNamespace(write_to=lambda path: None, speak=lambda is_on: None)
        xp, rank_env = load_backend(backend, "cpu"), RankEnv(rank=0, size=1, one_host=True)
        train(given.settings, given.plan, xp, rank_env, Group(backend=backend), display, voice)
    return steps


def _mlx_lm(folder: Path, counts: Counts) -> Steps:
    from mlx.optimizers import AdamW
    from mlx_lm import load
    from mlx_lm.tuner import datasets, trainer
    from mlx_lm.tuner.utils import linear_to_lora_layers

    steps = Steps(counts)

    def batches(**given: Any) -> Iterator[Any]:
        for batch in trainer.iterate_batches(**given):
            yield batch
            steps.end()

    model, tokenizer = load(str(folder))[:2]
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": RANK, "scale": 2, "dropout": 0})
    rows = datasets.CompletionsDataset(ROWS, tokenizer, "prompt", "completion", mask_prompt=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        file = f"{scratch}/adapters.safetensors"
        args = trainer.TrainingArgs(batch_size=len(ROWS), iters=TIMED_STEPS + 1, adapter_file=file)
        rows = datasets.CacheDataset(rows)
        trainer.train(model, AdamW(5e-4), rows, args=args, iterate_batches=batches)
    return steps


def _trl(
    folder: Path,
    counts: Counts,
    trainer: Callable[..., Any],
    config: Callable[..., Any],
    **own: Any,
) -> Steps:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback

    steps = Steps(counts)

    class Callback(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps.end()

    roles = {"prompt": "user", "completion": "assistant"}
    chats = [{k: [{"role": roles[k], "content": x}] for k, x in row.items()} for row in ROWS]
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        args = config(
            output_dir=scratch,
            max_steps=STEPS,
            per_device_train_batch_size=len(ROWS),
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": "bfloat16"},
            use_cpu=True,
            optim="adamw_torch_fused",
            save_strategy="no",
            disable_tqdm=True,
            **own,
        )
        trainer(
            model=str(folder),
            args=args,
            train_dataset=Dataset.from_list(chats),
            peft_config=LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[Callback()],
        ).train()
    return steps
