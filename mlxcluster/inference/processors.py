"""Logits processors: what a request's penalties, biases and grammar do before the draw.

Each costs nothing unless a request in the batch asks for it.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlxcluster.arrays import Array, Arrays
from mlxcluster.inference.sampling import IMPOSSIBLE
from mlxcluster.inference.scheduler import Running


def process(xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> Array:
    requests = [running.request for running in rows]
    if any(r.repetition_penalty != 1 for r in requests):
        logits_rv = _penalize_repetition(xp, logits_rv, rows)
    if any(r.logit_bias or r.presence_penalty or r.frequency_penalty for r in requests):
        logits_rv = _bias(xp, logits_rv, rows)
    if any(running.matcher for running in rows):
        logits_rv = _constrain(xp, logits_rv, rows)
    return logits_rv


def _penalize_repetition(xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> Array:
    """After CTRL (Keskar et al., 2019), with negative logits multiplied, as in transformers."""
    is_seen_rv = np.stack([running.seen(logits_rv.shape[1]) for running in rows])
    by_r1 = xp.asarray(np.array([[r.request.repetition_penalty] for r in rows], np.float32))
    penalized_rv = xp.where(logits_rv < 0, logits_rv * by_r1, logits_rv / by_r1)
    return xp.where(xp.asarray(is_seen_rv), penalized_rv, logits_rv)


def _bias(xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> Array:
    bias_rv = np.zeros(logits_rv.shape, np.float32)
    for bias, running in zip(bias_rv, rows, strict=True):
        request = running.request
        for token, times in Counter(running.reply).items():
            bias[token] -= request.presence_penalty + request.frequency_penalty * times
        for token, amount in request.logit_bias:
            bias[token] += amount
    return logits_rv + xp.asarray(bias_rv)


def _constrain(xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> Array:
    allowed_rv = np.ones(logits_rv.shape, bool)
    for allowed, running in zip(allowed_rv, rows, strict=True):
        if running.matcher:
            allowed[:] = running.matcher.allowed(running.reply, len(allowed))
    return xp.where(xp.asarray(allowed_rv), logits_rv, IMPOSSIBLE)
