"""Collectives on one bucket through a communicator, under a watchdog.

Communicators hang when a peer freezes, ignore Ctrl-C, and do not say which rank failed. So a call
runs on its own thread while the caller watches our heartbeats. Afterwards the ranks agree on the
outcome. If it failed though all are alive, they drop the communicator and redo it over sockets.
"""

import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.collectives.leaves import ITEM_BYTES, Bucket
from mlxcluster.collectives.sockets import Reduction, wide
from mlxcluster.collectives.team import Team
from mlxcluster.collectives.worker import Thread
from mlxcluster.errors import Timeout, first_line
from mlxcluster.transport.communicator import DTYPES, Communicator
from mlxcluster.transport.mesh import POLL_S

log = logging.getLogger(__name__)

# All ranks enter a call together, so it may take --timeout plus its bytes at this rate.
SLOWEST_BYTES_PER_S = 1e6


class WatchedCommunicator:
    """Each collective returns None if the sockets must do it instead."""

    def __init__(self, team: Team, communicator: Communicator) -> None:
        self.communicator = communicator
        self.failure: str | None = None
        self._team = team
        self._thread = Thread("communicator")

    def start(self, timeout_s: float) -> None:
        self._attempt(self.communicator.start, timeout_s)

    def all_reduce(self, bucket: Bucket, how: Reduction) -> Array | None:
        xp, (scales, divisor) = self.communicator.xp, how.factors()
        scale = scales[self._team.rank] if scales else 1 / divisor

        def work() -> Array:
            flat = xp.astype(xp.astype(bucket.on(xp), how.wire_dtype(bucket.dtype)), accumulate)
            if scale != 1:  # Before the sum, so that no device rounds the result its own way.
                flat = flat * scale if scale else xp.zeros([bucket.size], accumulate)
            total = self.communicator.all_reduce(flat, "sum" if how.op == "mean" else how.op)
            return xp.astype(total, bucket.dtype)

        accumulate = wide(bucket.dtype)
        # Communicators' max and min disagree with NumPy's, and with each other, about NaN.
        by_sum = how.op in ("sum", "mean") or bucket.dtype.startswith("int")
        return self._run(work, bucket, bucket.size) if by_sum else None

    def broadcast(self, bucket: Bucket, root: int) -> Array | None:
        communicator = self.communicator
        return self._run(
            lambda: communicator.broadcast(bucket.on(communicator.xp), root), bucket, bucket.size
        )

    def all_gather(self, bucket: Bucket, sizes: Sequence[int]) -> Array | None:
        def work() -> Array:
            xp = self.communicator.xp
            padding = xp.zeros([max(sizes) - bucket.size], bucket.dtype)
            rows = self.communicator.all_gather(xp.concat([bucket.on(xp), padding]))
            return xp.concat([row[:size] for row, size in zip(rows, sizes, strict=True)])

        return self._run(work, bucket, max(sizes) * len(sizes))

    def close(self) -> None:
        self._thread.stop(0.2)
        if self._thread.is_busy:
            self.communicator.abort()
            self._thread.stop(2.0)
            # gloo's threads need the GIL to let go of the call, and abort if Python has ended.
            time.sleep(0.5)

    def _run(self, work: Callable[[], Array], bucket: Bucket, elements: int) -> Array | None:
        if self.failure or bucket.dtype not in DTYPES or not elements:
            return None

        def evaluated() -> Array:
            result = work()
            self.communicator.xp.eval(result)
            return result

        assert self._team.mesh
        transfer_s = 2 * elements * ITEM_BYTES[wide(bucket.dtype)] / SLOWEST_BYTES_PER_S
        result = self._attempt(evaluated, self._team.mesh.timeout_s + transfer_s)
        if self.failure and self._team.rank == 0:
            log.warning(f"{self.failure}. The job goes on over sockets.")
        return result

    def _attempt(self, work: Callable[[], Any], timeout_s: float) -> Any:
        team, result, problem = self._team, None, ""
        try:
            try:
                result = self._watch(work, timeout_s)
            except (RuntimeError, ValueError, TimeoutError) as error:
                problem = first_line(error)
                self.communicator.abort()  # This also fails the ranks that wait for us.
            problems = [bytes(x).decode() for x in team.share(json.dumps(problem).encode())]
        except BaseException:
            self.failure = "A rank was lost"
            self.communicator.abort()
            raise
        for rank, theirs in enumerate(map(json.loads, problems)):
            if theirs and not self.failure:
                self.failure = f"{self.communicator.name} failed on {team.name(rank)}: {theirs}"
                self.communicator.abort()
        return None if self.failure else result

    def _watch(self, work: Callable[[], Any], timeout_s: float) -> Any:
        mesh, handle = self._team.mesh, self._thread.submit(work)
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:
            try:
                return handle.wait(timeout=POLL_S)
            except Timeout:
                if mesh and mesh.liveness.failure:
                    raise mesh.liveness.failure.error(self._team.during) from None
        raise TimeoutError(f"it did not finish within {timeout_s:.0f} s")
