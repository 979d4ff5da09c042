"""Each phase of `grpo.py`'s step, and the least time that the machine allows it.

    python scripts/bench/grpo_phases.py BACKEND MODEL DATA

The limits are measured with the same backend: a product of large square matrices, and of a large
matrix with one vector. A phase's floor counts only its products with the model's weights: their
operations or the reading of the float32 weights, whichever takes longer.
"""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import grpo_runs as runs
import numpy as np

from mlxcluster.arrays import Backend, capacity, load_backend
from mlxcluster.arrays.random import Stream
from mlxcluster.lm import ChatEncoder, LanguageModel, ModelSettings, Sampling, Tokenizer, find_model
from mlxcluster.lm.datum import Datum, cross_entropy


def timed(work: Callable[[], Any], repeats: int = 2) -> tuple[float, Any]:
    """The best time, so without what is done once."""
    times = []
    for _ in range(repeats):
        began, result = time.perf_counter(), work()
        times.append(time.perf_counter() - began)
    return min(times), result


def bytes_per_s(xp: Backend) -> float:
    matrix, vector = (
        xp.asarray(np.ones(shape, np.float32)) for shape in ((32768, 4096), (4096, 1))
    )
    on_host = xp.to_host(matrix), xp.to_host(vector)
    products = lambda: xp.to_host(matrix @ vector), lambda: on_host[0] @ on_host[1]
    return on_host[0].nbytes / min(timed(product, 4)[0] for product in products)


def main(backend: str, name: str, data: str) -> None:
    xp, source = load_backend(backend, "cpu"), find_model(name)
    flops, bandwidth = capacity.sustained_flops(xp, 2048), bytes_per_s(xp)
    model, tokenizer = LanguageModel(source, ModelSettings(), xp, "float32"), Tokenizer(source)
    params, prompt = (
        model.tuning.initial(0),
        ChatEncoder(source).prompt(runs.chat(runs.median_prompt(data))),
    )
    blocks = sum(map(math.prod, model.predictor.stage.model.lora.layers.values()))
    weights = blocks + source.config["vocab_size"] * source.config["hidden_size"]

    def sample(max_tokens: int) -> list[list[int]]:
        streams = [[Stream(g) for g in range(runs.GROUP_SIZE)]]
        [group] = model.at(params).sample(
            [prompt], streams, Sampling(max_tokens, tokenizer.end_tokens)
        )
        return group

    sample(2)
    reading_s, _ = timed(lambda: sample(1))
    sampling_s, rows = timed(lambda: sample(runs.MAX_TOKENS), 1)
    batch = [Datum.completing(prompt, row) for row in rows]
    learning_s, _ = timed(
        lambda: model.forward_backward(params, batch, cross_entropy, micro_batch=len(batch))
    )

    live = [sum(len(row) > t for row in rows) for t in range(max(map(len, rows)))]
    reading_floor_s = 2 * blocks * len(prompt) / flops
    phases = {
        "prompt": (reading_s, reading_floor_s),
        "decoding": (
            sampling_s - reading_s,
            sum(max(2 * weights * count / flops, 4 * weights / bandwidth) for count in live),
        ),
        "gradient": (learning_s, 2 * (reading_floor_s + 2 * weights * sum(live) / flops)),
    }
    print(f"{backend}: {flops / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.1f} GB/s", end="; ")
    print(f"{len(prompt)} prompt tokens, and {sum(live)} more in {len(live)} decoding steps")
    for phase, (seconds, floor_s) in phases.items():
        print(f"  {phase:9} {seconds:5.2f} s, floor {floor_s:5.2f} s: {floor_s / seconds:4.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
