"""Continuous batching: each batch is made afresh from the sequences that are ready for one.

After Orca (Yu et al., 2022), with prompts prefilled in chunks beside the others' next tokens, so
that a long prompt holds up nobody's reply. Nothing here touches a device or a socket.

Clients get equal shares of the batch and of each chunk. One that is alone may take everything,
and is preempted when another comes. Its requests go on later from their last token.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.inference.batch import Batch, Piece
from mlxcluster.inference.grammar import Grammars, Matcher
from mlxcluster.inference.prefix_cache import PrefixCache, Snapshot, most_idle
from mlxcluster.inference.requests import Request, Score

PROMPT_CHUNK_TOKENS = 256


@dataclass(frozen=True)
class Limits:
    max_batch: int
    cache_tokens: int
    stages: int = 1  # So many batches can be under way, and each takes that share of sequences.
    forks_anywhere: bool = True  # As every stage's `Runner` does.
    chunk_tokens: int = PROMPT_CHUNK_TOKENS
    # How much of a prompt's end the next turn's may lack, such as a `<think>` that was opened.
    rewritten_tokens: int = 0


@dataclass
class Running:
    request: Request
    tokens: list[int]
    cached_tokens: int
    sent: int  # How many of the tokens have been in a batch.
    matcher: Matcher | None = None
    scores: list[Score] | None = None  # Its prompt's so far, if they are wanted.
    snapshots: dict[int, Snapshot] = field(default_factory=dict)  # Those to come, by length.
    _seen: tuple[Host, int] | None = None

    def seen(self, vocabulary: int) -> Host:
        """Whether each token of the vocabulary is among its own."""
        is_seen, count = self._seen or (np.zeros(vocabulary, bool), 0)
        is_seen[self.tokens[count:]] = True
        self._seen = is_seen, len(self.tokens)
        return is_seen

    @property
    def is_scoring(self) -> bool:
        return self.scores is not None and not self.written

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.request.prompt_tokens :]

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    @property
    def written(self) -> int:
        return len(self.tokens) - self.request.prompt_tokens


class Scheduler:
    def __init__(self, limits: Limits, grammars: Grammars | None = None) -> None:
        self.running: dict[int, Running] = {}  # Who has waited longest comes first.
        self.waiting: dict[int, Request] = {}
        self._limits, self._grammars = limits, grammars
        self._cache = PrefixCache(
            limits.cache_tokens,
            forks_anywhere=limits.forks_anywhere,
            most_idle=most_idle(limits.max_batch),
        )

    @property
    def may_preempt(self) -> bool:
        """Whether a client that waits runs two requests fewer than another."""
        shares = self._shares() if self.waiting else Counter()
        most = max(shares.values(), default=0)
        return any(most >= shares[request.client] + 2 for request in self.waiting.values())

    def add(self, request: Request) -> None:
        """One whose reply has begun goes first."""
        if len(request.tokens) > request.prompt_tokens:
            self.waiting = {request.id: request, **self.waiting}
        else:
            self.waiting[request.id] = request

    def remove(self, request: int) -> None:
        self.waiting.pop(request, None)
        if self.running.pop(request, None):
            self._cache.close(request)

    def next_batch(self) -> Batch | None:
        self._admit()
        ready = [running for running in self.running.values() if running.unsent]
        chosen = ready[: math.ceil(len(self.running) / self._limits.stages)]
        prefilling = {running.request.client for running in chosen if running.unsent > 1}
        room = Counter(
            dict.fromkeys(prefilling, self._limits.chunk_tokens // (len(prefilling) or 1))
        )
        tokens: list[int] = []
        pieces = []
        for running in chosen:
            request, start = running.request, running.sent
            count = self._take(running, 1 + room[request.client])
            room[request.client] -= count - 1
            tokens += running.tokens[start : running.sent]
            wanted = not running.unsent, request.adapter, running.is_scoring
            pieces.append(Piece(request.id, start, count, *wanted))
            self.running[request.id] = self.running.pop(request.id)
        return Batch(tokens, pieces, self._cache.take_changes()) if pieces else None

    def _take(self, running: Running, most: int) -> int:
        """So many more of its tokens, but none past the next snapshot."""
        if snapshot := running.snapshots.pop(running.sent, None):
            self._cache.snapshot(running.request.id, snapshot)
        count = min(running.unsent, most, *(at - running.sent for at in running.snapshots))
        running.sent += count
        self._cache.extend(running.request.id, count)
        return count

    def _admit(self) -> None:
        while request := self._next_in_line():
            most_tokens = request.prompt_tokens + request.max_tokens
            if len(self.running) < self._limits.max_batch and self._cache.has_room(most_tokens):
                self._start(request, most_tokens)
            elif not self._preempt_for(request.client):
                return

    def _next_in_line(self) -> Request | None:
        """Of the client with the fewest running. A request that starts later may find its prefix
        cached. So a client starts no more than its next chunk can begin, and a prompt that is
        being prefilled is not started a second time."""
        if not self.waiting:
            return None
        shares, unread, prefilling = self._shares(), Counter[str](), []
        for running in (running for running in self.running.values() if running.unsent > 1):
            unread[running.request.client] += running.unsent - 1
            prefilling.append((_scope(running.request), running.tokens))
        due = (
            request
            for request in self.waiting.values()
            if unread[request.client] < self._limits.chunk_tokens
            and (_scope(request), request.tokens) not in prefilling
        )
        return min(due, key=lambda request: shares[request.client], default=None)

    def _start(self, request: Request, most_tokens: int) -> None:
        tokens = list(request.tokens)
        is_scored = request.scores_prompt and len(tokens) == request.prompt_tokens
        scores: list[Score] | None = [] if is_scored else None
        cached, shared = self._cache.open(request.id, tokens, _scope(request), most_tokens, scores)
        running = Running(self.waiting.pop(request.id), tokens, cached, cached, scores=scores)
        if not (self._limits.forks_anywhere or is_scored):
            running.snapshots = self._snapshots(request.prompt_tokens, cached, shared)
        if request.grammar:
            assert self._grammars, "this engine was given no tokenizer"
            running.matcher = self._grammars.matcher(request.grammar)
        self.running[request.id] = running
        # Clients with equal shares take turns.
        for later in [other for other in self.waiting.values() if other.client == request.client]:
            self.waiting[later.id] = self.waiting.pop(later.id)

    def _snapshots(self, prompt_tokens: int, cached: int, shared: int) -> dict[int, Snapshot]:
        """Where to keep a recurrent state, since other prompts are likely to part from this one."""
        wanted = {}
        if margin := self._limits.rewritten_tokens:
            if cached + 2 * margin <= shared < prompt_tokens - 2 * margin:
                wanted[shared] = Snapshot.BRANCH
            if prompt_tokens >= 2 * margin:
                wanted[prompt_tokens - margin] = Snapshot.TURN
        wanted[prompt_tokens - 1] = Snapshot.PROMPT
        return {length: kind for length, kind in wanted.items() if length >= max(cached, 1)}

    def _preempt_for(self, client: str) -> bool:
        """Put a request back in line, if its client would still run as many as this one."""
        shares = self._shares()
        spare = [
            running
            for running in self.running.values()
            if running.unsent and shares[running.request.client] >= shares[client] + 2
            if not running.is_scoring  # The scores of its batches under way would be lost.
        ]
        if not spare:
            return False
        victim = min(spare, key=lambda running: (-shares[running.request.client], running.sent))
        request = victim.request._replace(tokens=victim.tokens)
        self.remove(request.id)
        self.waiting = {request.id: request, **self.waiting}
        return True

    def _shares(self) -> Counter[str]:
        return Counter(running.request.client for running in self.running.values())


def _scope(request: Request) -> tuple[str, int, int | None]:
    return request.scope, request.adapter, request.logprobs if request.scores_prompt else None
