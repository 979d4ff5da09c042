"""From a batch's logits to each sequence's next token, by that sequence's own settings."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mlxcluster.arrays import NUMPY, Array, Arrays, Host
from mlxcluster.arrays.random import Stream
from mlxcluster.lm.decoder import indices
from mlxcluster.lm.sampling import Sampling, draw
from mlxcluster.serve.jobs import Token
from mlxcluster.serve.scheduler import Running

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def choose(xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> list[Token]:
    logits_rv = xp.astype(logits_rv, "float32")
    if xp.device == "cpu":
        xp, logits_rv = NUMPY, xp.to_host(logits_rv)
    drawn = _draw(xp, _biased(xp, logits_rv, rows), rows)
    tokens = []
    for i, running in enumerate(rows):
        job, token = running.job, drawn[i]
        is_last = running.written + 1 == job.max_tokens
        finish = "stop" if token in job.end_tokens else "length" if is_last else None
        tokens.append(Token(job.id, token, finish, running.cached_tokens))
        if job.logprobs is not None:
            tokens[-1] = _with_logprobs(tokens[-1], xp.to_host(logits_rv[i]), job.logprobs)
    return tokens


def _draw(xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> dict[int, int]:
    """The noise belongs to the seed and the position, so no batch or rank changes a reply."""
    alike: dict[Sampling, list[int]] = defaultdict(list)
    for i, running in enumerate(rows):
        job = running.job
        alike[Sampling(1, (), job.temperature, job.top_p, job.top_k)].append(i)
    drawn: dict[int, int] = {}
    for sampling, some in alike.items():
        theirs = logits_rv if len(alike) == 1 else xp.take(logits_rv, indices(xp, some))
        streams = [Stream(*rows[i].job.seed, rows[i].written) for i in some]
        drawn.update(zip(some, draw(xp, theirs, streams, sampling).tolist(), strict=True))
    return drawn


def _biased(xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> Array:
    jobs = [running.job for running in rows]
    if not any(job.logit_bias or job.presence_penalty or job.frequency_penalty for job in jobs):
        return logits_rv
    bias_rv = np.zeros(logits_rv.shape, np.float32)
    for bias, running, job in zip(bias_rv, rows, jobs, strict=True):
        for token, times in Counter(running.tokens[job.prompt_tokens :]).items():
            bias[token] -= job.presence_penalty + job.frequency_penalty * times
        for token, amount in job.logit_bias:
            bias[token] += amount
    return logits_rv + xp.asarray(bias_rv)


def _with_logprobs(token: Token, logits_v: Host, count: int) -> Token:
    """The model's own, before any temperature, filter or bias."""
    logprobs = np.fmax(logits_v - NUMPY.logsumexp(logits_v), _LEAST_LOGPROB)
    best = np.argpartition(-logprobs, min(count, len(logprobs) - 1))[:count]
    likeliest = [(int(i), float(logprobs[i])) for i in best[np.argsort(-logprobs[best])]]
    return token._replace(logprob=float(logprobs[token.token]), likeliest=likeliest)
