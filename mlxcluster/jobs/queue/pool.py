"""A queue's workers. One whose connection breaks keeps its jobs for a grace period."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from mlxcluster.disk import numbered_names
from mlxcluster.jobs.queue.placement import Capacity
from mlxcluster.jobs.queue.store import Store
from mlxcluster.jobs.resources import Resources
from mlxcluster.jobs.wire import Message
from mlxcluster.transport.handshake import plain_address
from mlxcluster.transport.routes import LOOPBACK

# A live worker reconnects at once. After the queue's restart it may need a few tries.
GRACE_S, RESTART_GRACE_S = 5.0, 30.0


@dataclass
class WorkerLink:
    """A worker's connection."""

    send: Callable[[Message, bytes], None]
    close: Callable[[], None]
    # Its own address, and the one at which it reached the queue.
    address: str = LOOPBACK
    queue_address: str = LOOPBACK


@dataclass
class Member:
    id: str
    name: str
    resources: Resources
    is_own: bool
    line: WorkerLink | None = None
    due_at: float = 0.0
    # The runs whose outputs it has.
    holds: set[str] = field(default_factory=set)
    # When the store last had no space for its next message, and why.
    stall: tuple[float, str] | None = None


class WorkerPool:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.members: dict[str, Member] = {}
        # To be sent once the transaction has committed.
        self.orders: list[tuple[WorkerLink, Message, bytes]] = []

    def recall(self, *, only_own: bool) -> None:
        """After a restart, expect the workers that were connected, except the queue's own."""
        for row in self._store.all("SELECT * FROM workers WHERE left_at IS NULL"):
            if row["is_own"] or not only_own:
                due_at = 0.0 if row["is_own"] else time.monotonic() + RESTART_GRACE_S
                facts = row["name"], Resources(**row["resources"]), bool(row["is_own"])
                self.members[row["id"]] = Member(row["id"], *facts, due_at=due_at)

    def admit(self, hello: Message, line: WorkerLink) -> Member:
        store, resources, worker = self._store, Resources(**hello["resources"]), hello["worker"]
        if not (name := store.value("SELECT name FROM workers WHERE id = ?", worker)):
            taken = {row[0] for row in store.all("SELECT name FROM workers WHERE left_at IS NULL")}
            host = resources.host.partition(".")[0][:40] or "worker"
            names = numbered_names(host)
            name = next(name for name in names if name not in taken)
            store.rows("DELETE FROM workers WHERE name = ?", name)
            new = {"id": worker, "name": name, "address": "", "resources": {}, "heard": 0}
            store.insert("workers", **new, is_own=hello["is_own"])
        now = {"address": line.address, "resources": hello["resources"], "left_at": None}
        store.update("workers", {"id": worker}, **now)
        if (before := self.members.get(worker)) and before.line:
            before.line.close()
        self.members[worker] = Member(worker, name, resources, hello["is_own"], line)
        return self.members[worker]

    def hang_up(self, member: Member) -> None:
        # After a stall, the queue itself closed the connection.
        grace_s = RESTART_GRACE_S if member.stall else GRACE_S
        member.line, member.due_at = None, time.monotonic() + grace_s

    def overdue(self) -> list[Member]:
        return [x for x in self.members.values() if not x.line and time.monotonic() > x.due_at]

    def remove(self, member: Member) -> None:
        self._store.update("workers", {"id": member.id}, left_at=time.time())
        self.members.pop(member.id, None)

    def line(self, worker: str) -> WorkerLink | None:
        return member.line if (member := self.members.get(worker)) else None

    def order(self, worker: str, message: Message, data: bytes = b"") -> None:
        if line := self.line(worker):
            self.orders.append((line, message, data))

    def idle_capacities(self) -> dict[str, Capacity]:
        members = sorted(self.members.values(), key=lambda member: member.name)
        return {x.id: Capacity(x.id, x.name, x.resources, x.is_own, bool(x.line)) for x in members}


def leader_address(lines: list[WorkerLink], node: int) -> str:
    """Where that node of a job reaches node 0, which may have called the queue on loopback."""
    far = [line for line in lines if not plain_address(line.address).is_loopback]
    if not far or lines[0] is far[0]:
        return lines[0].address
    return (lines[node] if lines[node] in far else far[0]).queue_address
