"""From a batch's logits to each sequence's next token, by that sequence's own settings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mlxcluster.arrays import NUMPY, Array, Arrays, Host, indices
from mlxcluster.arrays.random import Stream
from mlxcluster.inference.processors import process
from mlxcluster.inference.requests import Token
from mlxcluster.inference.sampling import Filter, draw
from mlxcluster.inference.scheduler import Running

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Choice:
    """The tokens lie on the device, and nothing waits for them until `read`."""

    def __init__(self, xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> None:
        self.rows = rows
        self.positions = [len(running.tokens) for running in rows]
        wide_rv = logits_rv = xp.astype(logits_rv, "float32")
        self.tokens_r = _draw(xp, process(xp, logits_rv, rows), rows)
        wanted = {"tokens_r": self.tokens_r}
        if any(running.request.scored for running in rows):
            temperatures_r1 = np.array([[running.request.temperature or 1.0] for running in rows])
            logits_rv = logits_rv / xp.asarray(temperatures_r1)
            chosen_r = xp.take_along(logits_rv, self.tokens_r[:, None])[:, 0]
            wanted["log_probs_r"] = chosen_r - xp.logsumexp(logits_rv)
        if any(running.request.logprobs is not None for running in rows):
            wanted["logits_rv"] = wide_rv
        self._download = xp.download(wanted)

    def read(self) -> Iterator[Token]:
        found = self._download()
        log_probs = found.get("log_probs_r", np.zeros(len(self.rows))).tolist()
        tokens = found["tokens_r"].tolist()
        for i, (running, drawn) in enumerate(zip(self.rows, tokens, strict=True)):
            request = running.request
            is_last = self.positions[i] + 1 == request.prompt_tokens + request.max_tokens
            if running.matcher and running.matcher.error:
                yield Token(request.id, drawn, "error", 0, error=running.matcher.error)
                continue
            end_tokens = (running.matcher or request).end_tokens
            finish = "stop" if drawn in end_tokens else "length" if is_last else None
            token = Token(request.id, drawn, finish, running.cached_tokens, log_probs[i])
            if request.logprobs is not None:
                token = _with_logprobs(token, found["logits_rv"][i], request.logprobs)
            yield token


def _draw(xp: Arrays, logits_rv: Array, rows: Sequence[Running]) -> Array:
    """The noise belongs to the request and the position, so no batch or rank changes a reply."""
    alike: dict[Filter, list[int]] = defaultdict(list)
    for i, running in enumerate(rows):
        request = running.request
        alike[Filter(request.temperature, request.top_p, request.top_k, request.min_p)].append(i)
    streams = [r.request.noise or Stream(*r.request.seed, r.written) for r in rows]
    if len(alike) == 1:
        return draw(xp, logits_rv, streams, *alike)
    parts = [
        draw(xp, xp.take(logits_rv, indices(xp, some)), [streams[i] for i in some], sampling)
        for sampling, some in alike.items()
    ]
    order = np.concatenate(list(alike.values()))
    return xp.take(xp.concat(parts), indices(xp, np.argsort(order)))


def _with_logprobs(token: Token, logits_v: Host, count: int) -> Token:
    """The model's own, before any temperature, filter or bias."""
    logprobs = np.fmax(logits_v - NUMPY.logsumexp(logits_v), _LEAST_LOGPROB)
    best = np.argpartition(-logprobs, min(count, len(logprobs) - 1))[:count]
    likeliest = [(int(i), float(logprobs[i])) for i in best[np.argsort(-logprobs[best])]]
    return token._replace(logprob=float(logprobs[token.token]), likeliest=likeliest)
