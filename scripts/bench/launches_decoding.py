"""The decoding rows of `launches.py`.

A token's count is the difference between a long run and a short one. The last row counts a whole
run instead, with its prefill and with requests that end one after another.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from counting import Counts, Row, mlx_counts, torch_counts

from mlxcluster.arrays import load_backend
from mlxcluster.arrays.random import Stream
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.requests import Request
from mlxcluster.inference.runner import Runner
from mlxcluster.inference.scheduler import Limits
from mlxcluster.lm import LanguageModel, ModelSettings, Sampling, find_model
from mlxcluster.lm.predictor import Predictor, load_predictor

SHORT, LONG, TIMED, RANK = 8, 10, 40, 16
PROMPTS = [[40 + (7 * i + j * (i + 1)) % 90 for j in range(12 + i % 9)] for i in range(64)]
GROUPS = [prompt for prompt in PROMPTS[:4] for _ in range(8)]
UNEVEN = [64 + 4 * i for i in range(16)]

# Writes so many tokens after each prompt.
Decode = Callable[[list[list[int]], list[int]], Any]


class Side(NamedTuple):
    generate: Decode
    serve: Decode
    roll_out: Decode


def mlx(folder: Path) -> Iterator[Row]:
    with mlx_counts(fused=False) as counts:
        sides = _ours(folder, "mlx"), _mlx_lm(folder)
        times = [_python_s(counts, pair, prompts) for _, pair, prompts in _works(*sides)]
    with mlx_counts() as counts:
        yield from _rows(counts, sides, times)
        whole = (_count(counts, side.serve, PROMPTS[: len(UNEVEN)], UNEVEN) for side in sides)
        yield Row("A token, over all of 16 uneven requests", *whole, max(UNEVEN))


def torch(folder: Path) -> Iterator[Row]:
    ours, peer = _ours(folder, "torch"), _transformers(folder)
    with torch_counts() as counts:
        yield from _rows(counts, (ours, peer), [None] * len(_works(ours, peer)))


def _works(*sides: Side) -> list[tuple[str, tuple[Decode, ...], list[list[int]]]]:
    generate, serve, roll_out = zip(*sides, strict=True)
    return [
        ("A token, generating", generate, PROMPTS[:1]),
        *((f"A token, serving {n}", serve, PROMPTS[:n]) for n in (1, 16, 64)),
        ("A token of 4 x 8 rollouts with LoRA", roll_out, GROUPS),
    ]


def _rows(counts: Counts, sides: tuple[Side, Side], times: list[Any]) -> Iterator[Row]:
    def of_more_tokens(decode: Decode, prompts: list[list[int]]) -> Counts:
        _, short, long = (
            _count(counts, decode, prompts, [n] * len(prompts)) for n in (1, SHORT, LONG)
        )
        return long - short

    for (work, pair, prompts), python_s in zip(_works(*sides), times, strict=True):
        yield Row(work, *(of_more_tokens(side, prompts) for side in pair), LONG - SHORT, python_s)


def _count(counts: Counts, decode: Decode, prompts: list[list[int]], tokens: list[int]) -> Counts:
    counts.take()
    decode(prompts, tokens)
    return counts.take()


def _python_s(counts: Counts, pair: tuple[Decode, ...], prompts: list[list[int]]) -> list[float]:
    """This thread's median time outside MLX's evaluation, from one forward pass to the next."""
    from mlx_lm.models.llama import MLP

    def timed(decode: Decode) -> float:
        marks, call = defaultdict[int, list[float]](list), MLP.__call__

        def marking(mlp: Any, x: Any) -> Any:
            marks[id(mlp)].append(time.thread_time() - counts.evaluating_s)
            return call(mlp, x)

        with patch.object(MLP, "__call__", marking):
            decode(prompts, [TIMED] * len(prompts))
        return float(np.median(np.diff(next(iter(marks.values())))))

    return [*map(timed, pair)]


def _ours(folder: Path, backend: str) -> Side:
    source, xp = find_model(str(folder)), load_backend(backend, "cpu")
    base = load_predictor(source, xp, "bfloat16")
    model = LanguageModel(source, ModelSettings(lora_rank=RANK), xp, "bfloat16")

    def generate(predictor: Predictor, prompts: list[list[int]], tokens: list[int]) -> None:
        streams = [[Stream(i)] for i in range(len(prompts))]
        predictor.generate(prompts, streams, Sampling(tokens[0], (), scored=predictor is not base))

    def serve(prompts: list[list[int]], tokens: list[int]) -> None:
        engine = Engine(Pipeline(Runner(base.decoder(), 1 << 16)), Limits(len(prompts), 1 << 16))
        for i, (prompt, most) in enumerate(zip(prompts, tokens, strict=True)):
            engine.scheduler.add(Request(i, prompt, len(prompt), most, (), temperature=1.0))
        while not engine.is_idle:
            engine.step()

    adapted = model.at(model.tuning.initial(0))
    return Side(functools.partial(generate, base), serve, functools.partial(generate, adapted))


def _mlx_lm(folder: Path) -> Side:
    from mlx_lm.generate import BatchGenerator, generate_step
    from mlx_lm.sample_utils import make_sampler
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    from mlxcluster.backends.mlx.setup import mx

    base, adapted, sampler = load_model(folder)[0], load_model(folder)[0], make_sampler(1.0)
    linear_to_lora_layers(adapted, len(adapted.layers), {"rank": RANK, "scale": 2, "dropout": 0})

    def generate(prompts: list[list[int]], tokens: list[int]) -> None:
        list(generate_step(mx.array(prompts[0]), base, max_tokens=tokens[0], sampler=sampler))

    def batch(model: Any, prompts: list[list[int]], tokens: list[int]) -> None:
        generator = BatchGenerator(model, sampler=sampler, completion_batch_size=len(prompts))
        generator.insert(prompts, tokens)
        while generator.next_generated():
            pass

    return Side(generate, functools.partial(batch, base), functools.partial(batch, adapted))


def _transformers(folder: Path) -> Side:
    """`generate` on a padded batch, which is also how TRL samples."""
    import peft
    import transformers

    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def generate(model: Any, prompts: list[list[int]], tokens: list[int]) -> None:
        padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        model.generate(
            **padded, do_sample=True, top_k=0, max_new_tokens=max(tokens), eos_token_id=1 << 20
        )

    adapted = peft.get_peft_model(load(), peft.LoraConfig(r=RANK, target_modules="all-linear"))
    base = functools.partial(generate, load())
    return Side(base, base, functools.partial(generate, adapted))
