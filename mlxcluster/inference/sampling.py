"""Drawing completions that do not depend on the backend, the batch or the rank.

A token is the largest of the logits plus Gumbel noise, and the noise comes from the row's
own stream. Where two frameworks' logits differ by 1e-4, that picks another token about once
in 15,000 draws; inverting the cumulative sum does so once in 20. To need little noise, a
draw first picks a block of 256 ids by its total probability, and then an id within it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlxcluster.arrays import Array, Arrays
from mlxcluster.arrays.random import Stream

BLOCK = 256
IMPOSSIBLE = -1e30  # Finite, so that a block with no candidate gives no NaN.


class Filter(NamedTuple):
    temperature: float = 1.0  # 0 always takes the likeliest token.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all.
    min_p: float = 0.0  # Of the likeliest token's probability.


def draw(xp: Arrays, logits_rv: Array, streams: Sequence[Stream], sampling: Filter) -> Array:
    """One token for each row, which stays on the device."""
    rows, vocabulary = logits_rv.shape
    logits_rv = xp.astype(logits_rv, "float32")
    if sampling.temperature == 0:
        return xp.astype(xp.argmax(logits_rv), "int32")
    logits_rv = logits_rv / sampling.temperature
    if 0 < sampling.top_k < vocabulary:
        least_kept = xp.sort(logits_rv)[:, -sampling.top_k, None]
        logits_rv = xp.where(logits_rv >= least_kept, logits_rv, IMPOSSIBLE)
    if sampling.top_p < 1:
        logits_rv = _nucleus(xp, logits_rv, sampling.top_p)
    if sampling.min_p:
        most_r1 = xp.take_along(logits_rv, xp.argmax(logits_rv)[:, None])
        is_kept = logits_rv >= most_r1 + math.log(sampling.min_p)
        logits_rv = xp.where(is_kept, logits_rv, IMPOSSIBLE)
    blocks = math.ceil(vocabulary / BLOCK)
    if padding := blocks * BLOCK - vocabulary:
        logits_rv = xp.concat([logits_rv, xp.zeros((rows, padding)) + IMPOSSIBLE], 1)
    noise = xp.asarray(np.stack([stream.gumbel(blocks + BLOCK) for stream in streams]))

    by_block = logits_rv.reshape(rows, blocks, BLOCK)
    block = xp.astype(xp.argmax(xp.logsumexp(by_block) + noise[:, :blocks]), "int32")
    first_block = xp.asarray(np.arange(rows, dtype=np.int32) * blocks)
    within = xp.take(by_block.reshape(-1, BLOCK), first_block + block)
    return block * BLOCK + xp.astype(xp.argmax(within + noise[:, blocks:]), "int32")


def _nucleus(xp: Arrays, logits_rv: Array, top_p: float) -> Array:
    """Keep the fewest most likely tokens whose probabilities reach `top_p`."""
    ascending = xp.sort(logits_rv)
    is_tail = xp.cumsum(xp.softmax(ascending))[:, :-1] <= 1 - top_p
    tail_sizes = xp.sum(xp.astype(is_tail, "int32"), 1)
    least_kept = xp.take_along(ascending, tail_sizes[:, None])
    return xp.where(logits_rv >= least_kept, logits_rv, IMPOSSIBLE)
