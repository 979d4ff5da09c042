"""Restarting a training function from its last checkpoint, on the ranks that are left."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from mlxcluster import ClusterError, Group, PeerLost
from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.cluster.elastic.loop import CommittedState, fleet_of_this_program
from mlxcluster.errors import Misuse, first_line
from torch_compat.distributed import world

log = logging.getLogger(__name__)

T = TypeVar("T")


class ElasticTrainer:
    def __init__(self, max_restarts: int = 3, restart_delay: float = 0.0) -> None:
        if max_restarts < 0 or not 0 <= restart_delay < float("inf"):
            raise Misuse("max_restarts and restart_delay must be finite, and 0 or more.")
        self.restarts = 0
        self._max_restarts, self._restart_delay = max_restarts, restart_delay
        self._running: tuple[Fleet, CommittedState] | None = None

    def fit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `fn(*args, **kwargs)`, and again on every rank if one is lost or raises.

        `fn` builds all that depends on the ranks, such as its DistributedWrapper and sampler.
        """
        world()
        self.restarts, delay_s = 0, 0.0

        def work(group: Group) -> T:
            nonlocal delay_s
            time.sleep(delay_s)
            delay_s = 0.0
            committed.settle()
            try:
                return fn(*args, **kwargs)
            except Exception as error:
                is_loss = isinstance(error, PeerLost)
                if self.restarts == self._max_restarts:
                    if is_loss:
                        raise ClusterError(f"{error}, after {self.restarts} restarts.") from None
                    raise
                self.restarts, delay_s = self.restarts + 1, self._restart_delay
                if is_loss:
                    raise
                log.exception(f"Restart {self.restarts} of {self._max_restarts}, after:")
                what = f"{group.name(group.rank)} failed: {first_line(error)}"
                raise PeerLost(group.rank, what) from error

        with fleet_of_this_program() as fleet:
            (committed := CommittedState(fleet)).begin(None)
            committed.expect(torch.zeros(0))
            self._running = fleet, committed
            try:
                return fleet.run_elastic(work)
            finally:
                self._running = None

    def save_checkpoint(self, state: Any) -> None:
        """Keep a copy of state dicts and plain values in memory. Every rank calls it together.

        A node that is waiting to join is admitted here, and `mlxcluster stop` takes effect.
        """
        fleet, committed = self._inside_fit()
        committed.commit(state)
        if fleet.is_stopping:
            raise KeyboardInterrupt
        fleet.admit_newcomers()

    def load_checkpoint(self) -> Any:
        """What was last saved, or None."""
        return self._inside_fit()[1].recall()

    def _inside_fit(self) -> tuple[Fleet, CommittedState]:
        if not self._running:
            raise Misuse("Checkpoints are saved and loaded inside the function given to fit().")
        return self._running
