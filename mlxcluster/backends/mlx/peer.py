"""mlx-lm's own training and generation, to time ours against. Each gives a record for each step."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from mlxcluster.backends.mlx.setup import mx

# isort: split
import mlx_lm
from mlx.optimizers import AdamW
from mlx_lm.sample_utils import make_sampler
from mlx_lm.tuner import datasets, trainer
from mlx_lm.tuner.utils import linear_to_lora_layers


def sft(
    folder: str,
    device: str,
    dtype: str,
    rows: Sequence[Mapping[str, str]],
    batch_size: int,
    lr: float,
) -> list[dict[str, float]]:
    model, tokenizer = _load(folder, device, dtype)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": 8, "scale": 2.0, "dropout": 0.0})
    data = datasets.CompletionsDataset(list(rows), tokenizer, "prompt", "completion", True)
    reports: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as scratch:
        arguments = trainer.TrainingArgs(
            batch_size=batch_size,
            iters=len(rows) // batch_size,
            steps_per_report=1,
            adapter_file=str(Path(scratch, "adapters.safetensors")),
        )
        callback = SimpleNamespace(on_train_loss_report=reports.append)
        cached = datasets.CacheDataset(data)
        trainer.train(model, AdamW(lr), cached, args=arguments, training_callback=callback)
    return [{"step_seconds": 1 / report["iterations_per_second"]} for report in reports]


def generate(
    folder: str,
    device: str,
    dtype: str,
    batches: Sequence[Sequence[str]],
    max_tokens: int,
    temperature: float,
) -> list[dict[str, float]]:
    model, tokenizer = _load(folder, device, dtype)
    options = {"max_tokens": max_tokens, "sampler": make_sampler(temperature)}
    options["stream"] = mx.default_stream(mx.default_device())  # Its own is always the GPU's.
    records = []
    for texts in batches:
        began = time.perf_counter()
        prompts = [tokenizer.encode(text) for text in texts]
        tokens = mlx_lm.batch_generate(model, tokenizer, prompts, **options).stats.generation_tokens
        records.append({"tokens": tokens, "step_seconds": time.perf_counter() - began})
    return records


def _load(folder: str, device: str, dtype: str) -> tuple[Any, Any]:
    mx.set_default_device(getattr(mx, device))
    model, tokenizer = mlx_lm.load(folder, lazy=True)
    model.set_dtype(getattr(mx, dtype))
    mx.eval(model.parameters())
    return model, tokenizer
