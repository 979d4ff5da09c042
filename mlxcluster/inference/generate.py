"""Completions of a known set of prompts: the engine, run until it is idle."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlxcluster import cancel
from mlxcluster.arrays.random import Stream
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.requests import Request
from mlxcluster.inference.scheduler import Limits

PREFILL_TOKENS = 1024  # Nobody waits for a first token, so chunks are larger than in serving.


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    end_tokens: Collection[int]
    temperature: float = 1.0  # 0 always takes the likeliest token.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all.
    scored: bool = False  # Also give log-probabilities, by the full softmax at `temperature`.
    min_p: float = 0.0
    repetition_penalty: float = 1.0


class Sampled(NamedTuple):
    tokens: list[int]  # One that ended keeps its end token.
    log_probs: list[float]  # If they were asked for.


def prefill_chunk(prompt_tokens: int, stages: int) -> int:
    """Several for each stage of a pipeline, whose later ones idle during the first."""
    chunks = 2 * stages if stages > 1 else 1
    return min(PREFILL_TOKENS, math.ceil(prompt_tokens / chunks))


def generate(
    pipeline: Pipeline,
    prompts: Sequence[Sequence[int]],
    streams: Sequence[Sequence[Stream]],
    sampling: Sampling,
) -> list[list[Sampled]]:
    """For each prompt, a completion per stream. A prompt is prefilled once."""
    groups = [[Sampled([], []) for _ in group] for group in streams]
    found = [completion for group in groups for completion in group]
    requests: list[Request] = []
    for prompt, group in zip(map(list, prompts), streams, strict=True):
        for noise in group:
            requests.append(
                Request(len(requests), prompt, len(prompt), noise=noise, **vars(sampling))
            )
    room = sum(2 * request.prompt_tokens + request.max_tokens for request in requests)
    chunk = prefill_chunk(sum(map(len, prompts)), pipeline.stages)
    limits = Limits(len(requests), room, pipeline.stages, pipeline.forks_anywhere, chunk)
    engine = Engine(pipeline, limits)
    for request in requests:
        engine.scheduler.add(request)
    while not engine.is_idle:
        cancel.check()
        for token in engine.step():
            found[token.request].tokens.append(token.token)
            if sampling.scored:
                found[token.request].log_probs.append(token.logprob)
    return groups
