"""From a batch's logits to each sequence's next token, by that sequence's own settings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from mlxcluster.arrays import Array, Arrays, indices
from mlxcluster.arrays.random import Stream
from mlxcluster.inference.processors import process
from mlxcluster.inference.requests import NO_TOKEN, Token
from mlxcluster.inference.sampling import Filter, draw
from mlxcluster.inference.scheduler import Running
from mlxcluster.inference.scores import score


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
            token = _token(running, self.positions[i], drawn, log_probs[i])
            if (count := running.request.logprobs) is not None:
                logprob, likeliest = score(found["logits_rv"][i], drawn, count)
                token = token._replace(logprob=logprob, likeliest=likeliest)
            yield token


def _token(running: Running, position: int, drawn: int, logprob: float) -> Token:
    request, matcher = running.request, running.matcher
    if matcher and matcher.error:
        return Token(request.id, NO_TOKEN, "error", 0, error=matcher.error)
    if not request.max_tokens:
        drawn = NO_TOKEN
    is_last = position + 1 >= request.prompt_tokens + request.max_tokens
    finish = "stop" if drawn in (matcher or request).end_tokens else "length" if is_last else None
    token = Token(request.id, drawn, finish, running.cached_tokens, logprob)
    if running.scores and position == request.prompt_tokens:
        return token._replace(prompt_scores=running.scores)
    return token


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
