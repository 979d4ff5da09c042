"""The control loop. Serving has no steps, so its ranks synchronize once a second, on a thread.

That is how all learn at the same moment that a node wants to join, or that they are to stop.
"""

import threading
from collections.abc import Callable

from mlxcluster import cancel
from mlxcluster.cluster.elastic.fleet import Fleet

PERIOD_S = 1.0


class ControlLoop:
    def __init__(self, fleet: Fleet, on_beat: Callable[[], None]) -> None:
        self._fleet, self._on_beat = fleet, on_beat
        self._error: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="control loop", daemon=True)
        self._thread.start()

    def has_ended(self) -> bool:
        """Whether the ranks are to pause, to regroup or stop. Raises if one of them is lost."""
        cancel.check()
        has_ended = not self._thread.is_alive()
        if self._error:
            raise self._error
        return has_ended

    def wait(self) -> None:
        while not self.has_ended():
            self._thread.join(PERIOD_S / 5)

    def close(self) -> None:
        """A beat that is still under way after this fails when its group is abandoned."""
        self._closing.set()
        self._thread.join(PERIOD_S)

    def _beat(self) -> None:
        try:
            while True:
                self._on_beat()
                self._fleet.share(None)
                is_over = self._fleet.is_stopping or self._fleet.has_newcomers
                if is_over or self._closing.wait(PERIOD_S):
                    return
        except Exception as error:
            self._error = error
