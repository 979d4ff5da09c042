"""Runs many episodes on one engine, so that some decode while others wait for their tools.

An episode is a generator. It yields what it needs next, a turn or the end of a call, and is resumed
once that is there. A turn is a new request, which finds the episode so far in the prefix cache.
"""

import concurrent.futures as futures
import itertools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from mlxcluster import cancel
from mlxcluster.arrays.random import Stream
from mlxcluster.inference.engine import Engine
from mlxcluster.inference.generate import Sampled, Sampling
from mlxcluster.inference.requests import Request
from mlxcluster.rl.calls import POLL_S, Call

T = TypeVar("T")


class Turn(NamedTuple):
    """It is answered with what was `Sampled`."""

    tokens: list[int]
    prompt_tokens: int  # The others count toward `max_tokens`.
    noise: Stream


Steps: TypeAlias = Generator[Turn | Call, Any, T]


def run_together(engine: Engine, sampling: Sampling, episodes: Sequence[Steps[T]]) -> list[T]:
    results: dict[int, T] = {}
    turns: dict[int, tuple[int, Sampled]] = {}  # By request.
    calls: dict[int, Call] = {}  # By episode.
    request_ids = itertools.count()

    def resume(episode: int, answer: Sampled | None = None) -> None:
        try:
            wanted = episodes[episode].send(answer)
        except StopIteration as end:
            results[episode] = end.value
            return
        if isinstance(wanted, Call):
            calls[episode] = wanted
        else:
            request = Request(next(request_ids), **wanted._asdict(), **vars(sampling))
            turns[request.id] = episode, Sampled([], [])
            engine.scheduler.add(request)

    for episode in range(len(episodes)):
        resume(episode)
    while turns or calls:
        cancel.check()
        if not turns:
            futures.wait([x.future for x in calls.values()], POLL_S, futures.FIRST_COMPLETED)
        for episode in [episode for episode, call in calls.items() if call.is_over]:
            del calls[episode]
            resume(episode)
        for token in engine.step() if turns else ():
            episode, sampled = turns[token.request]
            sampled.tokens.append(token.token)
            if sampling.scored:
                sampled.log_probs.append(token.logprob)
            if token.finish:
                del turns[token.request]
                resume(episode, sampled)
    return [results[episode] for episode in range(len(episodes))]
