"""`Engine`: keeps a pipeline of stages full of batches, and turns what comes back into tokens."""

from collections import deque

import numpy as np

from mlxcluster.arrays import NUMPY, indices
from mlxcluster.inference.batch import Batch
from mlxcluster.inference.choice import Choice
from mlxcluster.inference.grammar import Grammars
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.requests import Token
from mlxcluster.inference.scheduler import Limits, Scheduler
from mlxcluster.inference.scores import score_prompts

_UNREAD = -1  # In place of a token that is still on the device.


class Engine:
    """Add requests to its `scheduler`, and call `step` until it `is_idle`.

    On a single GPU, a step's tokens are read only after the next step has been launched. So the
    device never waits for Python, and a sequence runs one token past its end.
    """

    def __init__(
        self, pipeline: Pipeline, limits: Limits, grammars: Grammars | None = None
    ) -> None:
        self.scheduler = Scheduler(limits, grammars)
        self._pipeline, self._runner, self._stages = pipeline, pipeline.runner, limits.stages
        self._runs_ahead = limits.stages == 1 and not self._runner.xp.as_cpu
        self._under_way: deque[Batch] = deque()
        self._unread: Choice | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._under_way or self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Token]:
        scheduler, running = self.scheduler, self.scheduler.running.values()
        if self._unread and scheduler.may_preempt:  # A request goes back in line with its tokens.
            return self._catch_up()
        while len(self._under_way) < self._stages and (batch := scheduler.next_batch()):
            alone = not (self._under_way or any(r.unsent for r in running))
            self._pipeline.start(self._with_unread_tokens(batch), alone=alone)
            self._under_way.append(batch)
        # A penalty or a grammar needs the last token, but not until the layers are under way.
        tokens = self._catch_up() if any(r.request.reads_its_tokens for r in running) else []
        choice = self._choose(self._under_way.popleft()) if self._under_way else None
        if self._runs_ahead:
            choice, self._unread = self._unread, choice
        return tokens + (self._read(choice) if choice else [])

    def _catch_up(self) -> list[Token]:
        unread, self._unread = self._unread, None
        return self._read(unread) if unread else []

    def _choose(self, batch: Batch) -> Choice | None:
        xp, hidden_nd, running = self._runner.xp, self._pipeline.finish(), self.scheduler.running
        if any(piece.scored for piece in batch.pieces):
            hidden_nd = score_prompts(self._runner, batch.pieces, running, hidden_nd)
        predicting = [piece.sequence for piece in batch.pieces if piece.predicts]
        kept = [row for row, sequence in enumerate(predicting) if sequence in running]
        if not kept:
            return None
        if len(kept) < len(predicting):  # Some were removed on the way.
            hidden_nd = xp.take(hidden_nd, indices(xp, kept))
        logits_rv, rows = self._runner.logits(hidden_nd), [running[predicting[i]] for i in kept]
        if xp.as_cpu:  # NumPy reads the same memory, and faster.
            choice = Choice(NUMPY, xp.to_host(xp.astype(logits_rv, "float32")), rows)
        else:
            choice = Choice(xp, logits_rv, rows)
        for row in rows:
            if row.written + 1 < row.request.max_tokens:
                row.tokens.append(_UNREAD)
        return choice

    def _read(self, choice: Choice) -> list[Token]:
        tokens = []
        for row, position, token in zip(choice.rows, choice.positions, choice.read(), strict=True):
            row.tokens[position : position + 1] = [token.token]
            if token.request in self.scheduler.running:
                tokens.append(token)
                if token.finish:
                    self.scheduler.remove(token.request)
        return tokens

    def _with_unread_tokens(self, batch: Batch) -> Batch:
        if not self._unread:
            return batch
        xp, count = self._runner.xp, len(batch.tokens)
        unread = {row.request.id: count + i for i, row in enumerate(self._unread.rows)}
        sources = np.arange(count)
        for piece, end in zip(
            batch.pieces, np.cumsum([p.tokens for p in batch.pieces]), strict=True
        ):
            sources[end - 1] = unread.get(piece.sequence, end - 1)
        if np.array_equal(sources, count + np.arange(len(unread))):
            return batch._replace(tokens=self._unread.tokens_r)
        both = xp.concat([indices(xp, batch.tokens), self._unread.tokens_r])
        return batch._replace(tokens=xp.take(both, indices(xp, sources)))
