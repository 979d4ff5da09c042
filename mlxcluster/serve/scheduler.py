"""Continuous batching: each batch is made afresh from the sequences that are ready for one.

After Orca (Yu et al., 2022), with prompts read in chunks beside the others' next tokens, so that
a long prompt holds up nobody's reply. Nothing here touches an array or a socket.

Clients get equal shares of the batch and of each chunk. One that is alone may take everything,
and gives jobs back when another comes. Those go on later from their last token.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mlxcluster.lm.stage import Change, Piece
from mlxcluster.serve.jobs import Job
from mlxcluster.serve.ledger import Ledger

PROMPT_CHUNK_TOKENS = 256


@dataclass
class Running:
    job: Job
    tokens: list[int]
    cached_tokens: int
    sent: int  # How many of the tokens have been in a batch.

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    @property
    def written(self) -> int:
        return len(self.tokens) - self.job.prompt_tokens


class Batch(NamedTuple):
    tokens: list[int]
    pieces: list[Piece]
    changes: list[Change]


class Scheduler:
    """`stages` batches can be under way at once, so each takes that share of the sequences."""

    def __init__(self, max_batch: int, cache_tokens: int, stages: int) -> None:
        self.running: dict[int, Running] = {}  # Who has waited longest comes first.
        self.waiting: dict[int, Job] = {}
        self._max_batch = max_batch
        self._stages = stages
        self._ledger = Ledger(cache_tokens)

    def add(self, job: Job) -> None:
        self.waiting[job.id] = job

    def remove(self, job: int) -> None:
        self.waiting.pop(job, None)
        if self.running.pop(job, None):
            self._ledger.close(job)

    def next_batch(self) -> Batch | None:
        self._admit()
        ready = [running for running in self.running.values() if running.unsent]
        chosen = ready[: math.ceil(len(self.running) / self._stages)]
        readers = {running.job.client for running in chosen if running.unsent > 1}
        room = Counter({client: PROMPT_CHUNK_TOKENS // len(readers) for client in readers})
        tokens: list[int] = []
        pieces = []
        for running in chosen:
            job, start = running.job, running.sent
            count = min(running.unsent, 1 + room[job.client])
            room[job.client] -= count - 1
            running.sent += count
            tokens += running.tokens[start : running.sent]
            pieces.append(Piece(job.id, start, count, not running.unsent, job.adapted))
            self._ledger.extend(job.id, tokens[-count:])
            self.running[job.id] = self.running.pop(job.id)
        return Batch(tokens, pieces, self._ledger.take_changes()) if pieces else None

    def _admit(self) -> None:
        while job := self._next_in_line():
            most_tokens = job.prompt_tokens + job.max_tokens
            if len(self.running) < self._max_batch and self._ledger.has_room(most_tokens):
                self._start(job, most_tokens)
            elif not self._preempt_for(job.client):
                return

    def _next_in_line(self) -> Job | None:
        """Of the client with the fewest running. A client starts no more than its next chunk can
        begin, since a job that starts later may find its prefix cached."""
        if not self.waiting:
            return None
        shares, unread = self._shares(), Counter[str]()
        for running in self.running.values():
            unread[running.job.client] += running.unsent - 1
        due = (job for job in self.waiting.values() if unread[job.client] < PROMPT_CHUNK_TOKENS)
        return min(due, key=lambda job: shares[job.client], default=None)

    def _start(self, job: Job, most_tokens: int) -> None:
        cached = self._ledger.open(job.id, job.tokens, (job.scope, job.adapted), most_tokens)
        self.running[job.id] = Running(self.waiting.pop(job.id), list(job.tokens), cached, cached)
        # Clients with equal shares take turns.
        for later in [other for other in self.waiting.values() if other.client == job.client]:
            self.waiting[later.id] = self.waiting.pop(later.id)

    def _preempt_for(self, client: str) -> bool:
        """Put a job back in line, if its client would still have as many running as this one."""
        shares = self._shares()
        spare = [
            running
            for running in self.running.values()
            if running.unsent and shares[running.job.client] >= shares[client] + 2
        ]
        if not spare:
            return False
        victim = min(spare, key=lambda running: (-shares[running.job.client], running.sent))
        self.remove(victim.job.id)
        self.waiting = {victim.job.id: victim.job._replace(tokens=victim.tokens), **self.waiting}
        return True

    def _shares(self) -> Counter[str]:
        return Counter(running.job.client for running in self.running.values())
