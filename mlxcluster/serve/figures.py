"""What the dashboard shows of serving."""

import time

from mlxcluster.cluster import telemetry
from mlxcluster.serve.http.dispatcher import Dispatcher
from mlxcluster.serve.pipeline import ServingPipeline


class Figures:
    """Each rank reports its own speed. The one with the `dispatcher` also reports the totals."""

    def __init__(self, pipeline: ServingPipeline | None, dispatcher: Dispatcher | None) -> None:
        self._pipeline, self._dispatcher = pipeline, dispatcher
        self._before = self._counts()

    def show(self) -> None:
        now = self._counts()
        seconds, own, total = (a - b for a, b in zip(now, self._before, strict=True))
        self._before, seconds = now, max(seconds, 1e-3)
        telemetry.update(tokens_per_s=round(own / seconds, 1))
        if dispatcher := self._dispatcher:
            figures = {
                "all_tokens_per_s": round(total / seconds, 1),
                "running": dispatcher.running,
                "queued": dispatcher.queued,
                "first_token_s": dispatcher.first_token_s,
            }
            telemetry.report({name: x for name, x in figures.items() if x is not None})

    def _counts(self) -> tuple[float, int, int]:
        total = self._dispatcher.tokens_written if self._dispatcher else 0
        return time.monotonic(), self._pipeline.predictions if self._pipeline else 0, total
