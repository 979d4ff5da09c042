"""An elastic loop for a user's own script: `mlxcluster.elastic`, and `ElasticTrainer`'s base."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from mlxcluster.arrays import NUMPY, Array, Host, arrays_of, pytree
from mlxcluster.cluster import program, telemetry
from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.collectives import Group, messages
from mlxcluster.errors import ClusterError
from mlxcluster.transport.mailbox import Message


class CommittedState:
    """The last committed state of a program, as a copy in host memory on every rank."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._message = messages.write(None)
        self._commits: int | None = None
        self._places: dict[str, Any] = {}

    @property
    def commits(self) -> int:
        return self._commits or 0

    def begin(self, state: Any) -> None:
        """All ranks start from rank 0's state."""
        message = self._copy(state)
        if self._fleet.view.nodes[0] == self._fleet.node:
            self._message, self._commits = message, 0

    def settle(self) -> None:
        """Bring every rank of a new group to the newest state. Call this first."""
        fleet = self._fleet
        program.go_on_with(fleet.group)
        if not (newest := fleet.newest(self._commits)):
            raise ClusterError("Every node that held the program's state has been lost.")
        fleet.report_merge(newest.rank, self._commits)

        def give() -> Message:
            return Message([self._commits, self._message.about], self._message.parts)

        if message := fleet.transfer_state(newest, give):
            commits, about = message.about
            self._message, self._commits = Message(about, message.parts), commits
        fleet.mark_synced()

    def commit(self, state: Any) -> None:
        message = self._copy(state)
        self._fleet.share(None)
        self._message, self._commits = message, self.commits + 1

    def recall(self) -> Any:
        """A copy of the state, with each array in the framework and on the device it last had."""
        usual = next((xp for xp in self._places.values() if xp is not NUMPY), NUMPY)

        def adopt(path: str, host: Host) -> Array:
            return self._places.get(path, usual).adopt(host)

        return messages.read(messages.copy(self._message), adopt, "A rank")

    @property
    def is_empty(self) -> bool:
        return self._commits is None

    def expect(self, like: Any) -> None:
        self._places = {path: arrays_of(x) for path, x in pytree.flatten(like).items()}

    def _copy(self, state: Any) -> Message:
        self.expect(state)
        return messages.copy(messages.write(state))


@contextlib.contextmanager
def fleet_of_this_program(*, may_fork: bool = False) -> Iterator[Fleet]:
    group = program.init()
    with Fleet(group, *program.joined_as(), may_fork=may_fork) as fleet:
        yield fleet


def elastic(
    step: Callable[[Group, int], object],
    *,
    steps: int,
    save: Callable[[], Any],
    load: Callable[[Any], object],
    either_half: bool = False,
) -> Group:
    """Call `step(group, n)` for each n in `range(steps)`, whichever ranks come and go.

    `save()` gives all that a step changes, as a pytree of arrays and plain values, and is copied
    after each one. When the ranks change, `load` is given the last copy and the step is done
    again. Returns the group that did the last step.

    After a split, one side goes on. With `either_half`, two equal halves both do, and the one that
    is further along wins when they meet. So pass it only if a step changes nothing but that state.
    """
    with fleet_of_this_program(may_fork=either_half) as fleet:
        committed = CommittedState(fleet)
        committed.begin(save())
        telemetry.plan(total_steps=steps)

        def work(group: Group) -> None:
            committed.settle()
            load(committed.recall())
            telemetry.update(status="running")
            while committed.commits < steps and not fleet.is_stopping:
                fleet.admit_newcomers()
                group.moment = f" at step {committed.commits}"
                step(group, committed.commits)
                committed.commit(save())
                telemetry.update(step=committed.commits)
            group.moment = ""
            fleet.admit_before_exit()

        try:
            fleet.run_elastic(work)
        except BaseException:
            if not committed.is_empty:  # So that the program can still save a whole step.
                load(committed.recall())
            raise
        return fleet.group
