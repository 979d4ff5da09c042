"""Continuous batching: each batch is made afresh from the sequences that are ready for one.

After Orca (Yu et al., 2022), with prompts read in chunks beside the others' next tokens, so that
a long prompt holds up nobody's reply. Nothing here touches an array or a socket.
"""

import math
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
        tokens: list[int] = []
        pieces, room = [], PROMPT_CHUNK_TOKENS
        for running in ready[: math.ceil(len(self.running) / self._stages)]:
            job, start, count = running.job, running.sent, min(running.unsent, 1 + room)
            room -= count - 1
            running.sent += count
            tokens += running.tokens[start : running.sent]
            pieces.append(Piece(job.id, start, count, not running.unsent, job.adapted))
            self._ledger.extend(job.id, tokens[-count:])
            self.running[job.id] = self.running.pop(job.id)
        return Batch(tokens, pieces, self._ledger.take_changes()) if pieces else None

    def _admit(self) -> None:
        """No more than the next batch can begin: who comes later may find its prefix cached."""
        for job in list(self.waiting.values()):
            most_tokens = job.prompt_tokens + job.max_tokens
            unread = sum(running.unsent for running in self.running.values())
            is_full = len(self.running) == self._max_batch or unread >= PROMPT_CHUNK_TOKENS + len(
                self.running
            )
            if is_full or not self._ledger.has_room(most_tokens):
                return
            cached = self._ledger.open(job.id, job.tokens, job.adapted, most_tokens)
            self.running[job.id] = Running(
                self.waiting.pop(job.id), list(job.tokens), cached, cached
            )
