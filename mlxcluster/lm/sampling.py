"""Drawing completions that do not depend on the backend, the batch or the rank.

A token is the largest of the logits plus Gumbel noise, and the noise comes from the row's
own stream. Where two frameworks' logits differ by 1e-4, that picks another token about once
in 15,000 draws; inverting the cumulative sum does so once in 20. To need little noise, a
draw first picks a block of 256 ids by its total probability, and then an id within it.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlxcluster import cancel
from mlxcluster.arrays import NUMPY, Array, Arrays, Host
from mlxcluster.arrays.random import Stream
from mlxcluster.lm.decoder import Generation, Tokens, indices

BLOCK = 256
_IMPOSSIBLE = -1e30  # Finite, so that a block with no candidate gives no NaN.


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    end_tokens: Collection[int]
    temperature: float = 1.0  # 0 always takes the likeliest token.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all.
    scored: bool = False  # Also give log-probabilities, by the full softmax at `temperature`.


class Sampled(NamedTuple):
    tokens: list[int]  # One that ended keeps its end token.
    log_probs: list[float]  # If they were asked for.


def generate(
    generation: Generation,
    xp: Arrays,
    prompts: Sequence[Tokens],
    streams: Sequence[Sequence[Stream]],
    sampling: Sampling,
    launch: Callable[..., None] | None = None,
) -> list[list[Sampled]]:
    """For each prompt, a completion per stream.

    With `launch`, tokens stay on the device, and Python reads each one only after it has launched
    the next. So the device never waits, and a row runs one token past its end.
    """
    width = max(map(len, streams))
    noise = {p * width + g: x for p, group in enumerate(streams) for g, x in enumerate(group)}
    found, ended = {row: Sampled([], []) for row in noise}, set[int]()
    unread: deque[tuple[list[int], Array, Array]] = deque()

    def read(rows: list[int], tokens_r: Array, log_probs_r: Array) -> None:
        log_probs = log_probs_r.tolist() if sampling.scored else []
        for i, (row, token) in enumerate(zip(rows, tokens_r.tolist(), strict=True)):
            if row not in ended:
                found[row].tokens.append(token)
                found[row].log_probs.extend(log_probs[i : i + 1])
                if token in sampling.end_tokens:
                    ended.add(row)

    rows, tokens = list(noise), [prompts[row // width][-1] for row in noise]
    for _ in range(sampling.max_tokens):
        cancel.check()
        logits_rv = generation.next_logits(rows, tokens)
        on, logits_rv = (xp, logits_rv) if launch else _where_fastest(xp, logits_rv)
        tokens_r = _pick(on, logits_rv, [noise[row] for row in rows], sampling)
        log_probs_r = _log_probs(on, logits_rv, tokens_r, sampling) if sampling.scored else []
        unread.append((rows, tokens_r, log_probs_r))
        if launch:
            launch(tokens_r, log_probs_r)
        if len(unread) > bool(launch):
            read(*unread.popleft())
        if not (kept := [i for i, row in enumerate(rows) if row not in ended]):
            break
        rows, tokens = [rows[i] for i in kept], on.take(tokens_r, indices(on, kept))
    for last in unread:
        read(*last)
    return [[found[p * width + g] for g in range(len(group))] for p, group in enumerate(streams)]


def draw(xp: Arrays, logits_rv: Array, streams: Sequence[Stream], sampling: Sampling) -> Host:
    """One token for each row."""
    return draw_on_device(*_where_fastest(xp, logits_rv), streams, sampling)


def draw_on_device(
    xp: Arrays, logits_rv: Array, streams: Sequence[Stream], sampling: Sampling
) -> Host:
    return xp.to_host(_pick(xp, logits_rv, streams, sampling))


def _where_fastest(xp: Arrays, logits_rv: Array) -> tuple[Arrays, Array]:
    """On a CPU, NumPy reads the same memory, and is far faster here than MLX."""
    if isinstance(logits_rv, np.ndarray):
        return NUMPY, logits_rv
    return (NUMPY, xp.to_host(logits_rv)) if xp.device == "cpu" else (xp, logits_rv)


def _pick(xp: Arrays, logits_rv: Array, streams: Sequence[Stream], sampling: Sampling) -> Array:
    rows, vocabulary = logits_rv.shape
    logits_rv = xp.astype(logits_rv, "float32")
    if sampling.temperature == 0:
        return xp.astype(xp.argmax(logits_rv), "int32")
    logits_rv = logits_rv / sampling.temperature
    if 0 < sampling.top_k < vocabulary:
        least_kept = xp.sort(logits_rv)[:, -sampling.top_k, None]
        logits_rv = xp.where(logits_rv >= least_kept, logits_rv, _IMPOSSIBLE)
    if sampling.top_p < 1:
        logits_rv = _nucleus(xp, logits_rv, sampling.top_p)
    blocks = math.ceil(vocabulary / BLOCK)
    if padding := blocks * BLOCK - vocabulary:
        logits_rv = xp.concat([logits_rv, xp.zeros((rows, padding)) + _IMPOSSIBLE], 1)
    noise = xp.asarray(np.stack([stream.gumbel(blocks + BLOCK) for stream in streams]))

    by_block = logits_rv.reshape(rows, blocks, BLOCK)
    block = xp.astype(xp.argmax(xp.logsumexp(by_block) + noise[:, :blocks]), "int32")
    first_block = xp.asarray(np.arange(rows, dtype=np.int32) * blocks)
    within = xp.take(by_block.reshape(-1, BLOCK), first_block + block)
    return block * BLOCK + xp.astype(xp.argmax(within + noise[:, blocks:]), "int32")


def _log_probs(xp: Arrays, logits_rv: Array, tokens_r: Array, sampling: Sampling) -> Array:
    logits_rv = xp.astype(logits_rv, "float32") / (sampling.temperature or 1)
    return xp.take_along(logits_rv, tokens_r[:, None])[:, 0] - xp.logsumexp(logits_rv)


def _nucleus(xp: Arrays, logits_rv: Array, top_p: float) -> Array:
    """Keep the fewest most likely tokens whose probabilities reach `top_p`."""
    ascending = xp.sort(logits_rv)
    is_tail = xp.cumsum(xp.softmax(ascending))[:, :-1] <= 1 - top_p
    tail_sizes = xp.sum(xp.astype(is_tail, "int32"), 1)
    least_kept = xp.take_along(ascending, tail_sizes[:, None])
    return xp.where(logits_rv >= least_kept, logits_rv, _IMPOSSIBLE)
