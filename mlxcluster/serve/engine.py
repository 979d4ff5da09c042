"""`Engine`: takes jobs, keeps its replica's ring full of batches, and tells of each new token."""

import contextlib
import queue
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from mlxcluster.lm.decoder import indices
from mlxcluster.serve.channel import POLL_S
from mlxcluster.serve.choice import choose
from mlxcluster.serve.jobs import Job, Token
from mlxcluster.serve.ring import Ring
from mlxcluster.serve.scheduler import Batch, Scheduler

# A job, or the id of one to drop.
Order: TypeAlias = Job | int


class Engine:
    def __init__(self, ring: Ring, max_batch: int, cache_tokens: int) -> None:
        self._ring = ring
        self._scheduler = Scheduler(max_batch, cache_tokens, ring.size)
        self._inbox: queue.SimpleQueue[Order | Exception] = queue.SimpleQueue()
        self._under_way: deque[Batch] = deque()

    def tell(self, order: Order | Exception) -> None:
        """From any thread. `run` raises the exception."""
        self._inbox.put(order)

    def run(self, emit: Callable[[list[Token]], None], until: Callable[[], bool]) -> None:
        while not until():
            self._read_inbox()
            while len(self._under_way) < self._ring.size and (
                batch := self._scheduler.next_batch()
            ):
                others_ready = any(r.unsent for r in self._scheduler.running.values())
                self._ring.start(batch, alone=not (self._under_way or others_ready))
                self._under_way.append(batch)
            if self._under_way and (tokens := self._finish(self._under_way.popleft())):
                emit(tokens)
        self._ring.dismiss()

    def _read_inbox(self) -> None:
        is_idle = not (self._under_way or self._scheduler.running or self._scheduler.waiting)
        with contextlib.suppress(queue.Empty):
            while True:
                order, is_idle = self._inbox.get(is_idle, POLL_S), False
                if isinstance(order, Exception):
                    raise order
                if isinstance(order, int):
                    self._scheduler.remove(order)
                else:
                    self._scheduler.add(order)

    def _finish(self, batch: Batch) -> list[Token]:
        stage, hidden_nd, running = self._ring.stage, self._ring.finish(), self._scheduler.running
        predicting = [piece.sequence for piece in batch.pieces if piece.predicts]
        rows = [row for row, job in enumerate(predicting) if job in running]
        if not rows:
            return []
        if len(rows) < len(predicting):  # Some were dropped on the way.
            hidden_nd = stage.xp.take(hidden_nd, indices(stage.xp, rows))
        tokens = choose(stage.xp, stage.logits(hidden_nd), [running[predicting[i]] for i in rows])
        for token in tokens:
            running[token.job].tokens.append(token.token)
            if token.finish:
                self._scheduler.remove(token.job)
        return tokens
