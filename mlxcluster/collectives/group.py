"""`Group`: the ranks of a job, and what they can do together. docs/python.md is its manual.

Collectives take an MLX, torch or NumPy array, a number, or a pytree of them. The input is left
unchanged, and the result is of the same kind on the same device, with the same bits on every
rank. With `async_op=True` they return a `Handle` at once.
"""

import json
import math
import numbers
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from mlxcluster.arrays import NUMPY, Array, Arrays, Host, arrays_of, attach, pytree
from mlxcluster.collectives import messages
from mlxcluster.collectives.leaves import Leaves
from mlxcluster.collectives.operations import Operations
from mlxcluster.collectives.sockets import OPS, UNSTATED
from mlxcluster.collectives.team import Call, Declined, Team
from mlxcluster.collectives.watched import WatchedCommunicator
from mlxcluster.collectives.worker import Worker
from mlxcluster.errors import Misuse, PeerLost, Timeout
from mlxcluster.transport.communicator import Communicator
from mlxcluster.transport.link import Link
from mlxcluster.transport.liveness import Failure, Notes
from mlxcluster.transport.mailbox import Mailbox, Message

T = TypeVar("T")
Op: TypeAlias = Literal["sum", "mean", "max", "min"]
Wire: TypeAlias = Literal["bf16"] | None

# A rank that fails because another did waits this long, so that the cause is shown first.
DEFERENCE_S = 0.3
_END: Any = object()


class Group:
    """Made by `mlxcluster.init()` or `split`. Its membership never changes."""

    def __init__(
        self,
        team: Team | None = None,
        backend: str = "numpy",
        device: str = "auto",
        parent: "Group | None" = None,
    ) -> None:
        self._team = team = team or Team()
        self.rank, self.size, self.backend = team.rank, team.size, backend
        self.closed = False
        self._device, self._parent = device, parent
        self._operations = Operations(team)
        self._worker: Worker = parent._worker if parent else Worker(team.mode)
        self._mailbox: Mailbox | None = (
            parent._mailbox if parent else Mailbox(team.mesh) if team.mesh else None
        )
        self._to_self: dict[str, deque[Message]] = defaultdict(deque)
        self._splits = 0
        self._weightless = False

    @property
    def device(self) -> str:
        """Where this rank computes, as its backend spells it."""
        return self._arrays().device

    @property
    def transport(self) -> str:
        """What carries the collectives' tensors now."""
        return (
            communicator.communicator.name
            if (communicator := self._operations.communicator)
            else "socket"
        )

    @property
    def bytes_sent(self) -> int:
        """By this process so far, over our sockets."""
        return self._team.mesh.bytes_sent if self._team.mesh else 0

    def all_reduce(
        self, x: Any, *, op: Op = "sum", wire: Wire = None, async_op: bool = False
    ) -> Any:
        """Combine across ranks. Half precision is accumulated in float32."""
        leaves = Leaves(x, as_floats=_checked(op) == "mean")
        return self._reduce(leaves, op, 1.0, wire, async_op)

    def average_gradients(
        self,
        grads: Any,
        *,
        weight: float | None = None,
        model: Any = None,
        wire: Wire = None,
        async_op: bool = False,
    ) -> Any:
        """The mean over the ranks, each counting by its `weight`, such as its batch's size.

        A rank that states none counts as the average of those that do.
        `model` is needed where an MLX rank with convolutions shares a job with torch ranks.
        """
        if weight is not None and not 0 <= (weight := float(weight)) < math.inf:
            raise Misuse(f"weight must be a finite number of 0 or more, not {weight}.")
        leaves = Leaves(grads, model=model, as_floats=True)
        if self.size == 1 and weight != 0 and not async_op:
            return grads
        weight = 0.0 if self._weightless else UNSTATED if weight is None else weight
        return self._reduce(leaves, "mean", weight, wire, async_op)

    def broadcast(self, x: Any, *, root: int = 0, model: Any = None, async_op: bool = False) -> Any:
        """The root's pytree. The others pass one of the same shapes, whose values are ignored."""
        leaves, root = Leaves(x, model=model), self._rank(root)
        return self._run(lambda: self._operations.broadcast(leaves, root), leaves, async_op)

    def all_gather(self, x: Any, *, async_op: bool = False) -> Any:
        """Every rank's arrays joined along axis 0, whose lengths may differ. Scalars stack."""
        leaves = Leaves(x)
        return self._run(lambda: self._operations.all_gather(leaves), leaves, async_op)

    def reduce_scatter(self, x: Any, *, op: Op = "sum", async_op: bool = False) -> Any:
        """This rank's part of `all_reduce(x)`, as `numpy.array_split` cuts axis 0."""
        leaves = Leaves(x, as_floats=_checked(op) == "mean")
        for leaf in leaves.all:
            if not leaf.shape:
                raise Misuse(f"reduce_scatter cuts axis 0, but {leaf.path or 'this'} is a scalar.")
        return self._run(lambda: self._operations.reduce_scatter(leaves, op), leaves, async_op)

    def all_to_all(self, xs: Sequence[Any], *, async_op: bool = False) -> Any:
        """`xs[r]` goes to rank r, and the result holds what each rank sent. Shapes may differ."""
        if not isinstance(xs, list | tuple) or len(xs) != self.size:
            raise Misuse(
                f"all_to_all takes a list with one item for each of the {self.size} ranks."
            )
        outgoing = [messages.write(x) for x in xs]
        outgoing[self.rank] = messages.copy(outgoing[self.rank])
        kinds = {path: arrays_of(x) for path, x in pytree.flatten(xs[self.rank]).items()}

        def adopt(path: str, host: Host) -> Array:
            return (kinds.get(path) or next(iter(kinds.values()), NUMPY)).adopt(host)

        def finish(received: list[Message]) -> list[Any]:
            return [messages.read(x, adopt, self.name(rank)) for rank, x in enumerate(received)]

        return self._start(lambda: self._operations.all_to_all(outgoing), finish, async_op)

    def barrier(self, *, async_op: bool = False) -> Any:
        return self._start(lambda: self._team.open(Call("barrier")), lambda _: None, async_op)

    def split(self, color: int | str) -> "Group":
        """The group of the ranks that pass this color, numbered in their present order."""
        if not isinstance(color, numbers.Integral | str):
            raise Misuse(f"A color is a whole number or a string, not a {type(color).__name__}.")
        color = color if isinstance(color, str) else int(color)
        colors = self._worker.run(lambda: self._operations.gather_json(color, Call("split")))
        self._splits += 1
        ranks = [rank for rank, theirs in enumerate(colors) if theirs == color]
        team = self._team.part(ranks, f"split {self._splits}, color {color!r}")
        return Group(team, self.backend, self._device, self)

    def send(self, x: Any, dst: int, *, tag: int | str = 0) -> None:
        """Returns once `x` is on its way, without waiting for the `recv`."""
        self._send(x, [dst], tag, "send")

    def multicast(self, x: Any, dsts: Iterable[int], *, tag: int | str = 0) -> None:
        """Send to several ranks, which relay it along a tree. Each takes it with `recv`."""
        self._send(x, dsts, tag, "multicast")

    def recv(self, src: int, *, tag: int | str = 0, timeout: float | None = None) -> Any:
        """That rank's next message with this tag, as arrays of this rank's backend."""
        message = self.recv_message(self._rank(src), self._topic(tag), timeout)
        return messages.read(message, lambda _, host: self._arrays().adopt(host), self.name(src))

    def together(self, batches: Iterable[T]) -> Iterator[T]:
        """This rank's batches, for as long as any rank has one.

        A rank that has run out gets its last batch again, and `average_gradients` gives it no
        weight. So it goes on applying the others' updates, and nobody waits for it.
        """
        mine, batch = iter(batches), _END
        while True:
            ran_out = (fresh := next(mine, _END)) is _END
            batch = batch if ran_out else fresh
            states = self.gather_json([ran_out, batch is _END])
            if all(done for done, _ in states):
                return
            for rank in (rank for rank, (_, empty) in enumerate(states) if empty):
                raise Misuse(f"{self.name(rank)} has no batch at all. Use mlxcluster.Sampler.")
            self._weightless = ran_out
            try:
                yield batch
            finally:
                self._weightless = False

    def close(self) -> None:
        """Leave the job. For a group from `split`, this does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        was_open = not (self._parent or self.closed)
        self.abandon(error)
        if was_open and isinstance(error, PeerLost):
            time.sleep(DEFERENCE_S)

    def __repr__(self) -> str:
        return f"<Group: rank {self.rank} of {self.size}, {self.backend} over {self.transport}>"

    # The rest is for mlxcluster's own use.

    def abandon(self, error: BaseException | None) -> None:
        """Close, and tell the others why."""
        if self._parent or self.closed:
            return
        self.closed, failure = True, self.failure_of(error)
        try:
            if not failure:
                self._worker.drain()
            if self._mailbox:
                self._mailbox.close(finish=not failure)
        finally:
            if self._team.mesh:
                self._team.mesh.close(failure)
            if self._operations.watched:
                self._operations.watched.close()
            self._worker.stop()

    def check(self) -> None:
        """Raise now if a rank is known to be lost, rather than in the next collective."""
        if self._team.mesh and (failure := self._team.mesh.liveness.failure):
            raise PeerLost(failure.rank, failure.message + self.moment * (not failure.relayed))

    def silent_s(self, rank: int) -> float:
        return self._team.mesh.liveness.silent_s(rank) if self._team.mesh else 0.0

    def address(self, rank: int) -> str | None:
        peer = self._team.mesh and self._team.mesh.peers.get(rank)
        return peer.address if peer else None

    @property
    def secret(self) -> bytes | None:
        return self._team.mesh.me.secret if self._team.mesh else None

    @property
    def moment(self) -> str:
        """The suffix that errors get to say when they happened: " at step 12"."""
        return self._team.mode.moment

    @moment.setter
    def moment(self, moment: str) -> None:
        self._team.mode.moment = moment

    @property
    def waited_s(self) -> float:
        """The time that this process has spent blocked on other ranks, up to this moment."""
        return self._worker.waited_s

    def carry(self, notes: Notes) -> None:
        """Piggyback these notes on every heartbeat."""
        if self._team.mesh:
            self._team.mesh.liveness.notes = notes

    def name(self, rank: int) -> str:
        return self._team.name(rank)

    def link(self, rank: int) -> Link:
        return self._team.link(rank)

    def link_speeds(self, rank: int) -> list[float]:
        """In bytes a second from that rank to each, or 0 where that was not measured."""
        members = self._team.members
        return [self._team.speeds[members[rank]][other] for other in members]

    def gather_json(self, value: Any, call: str = "gather") -> list[Any]:
        """Every rank's JSON value, by rank, on every rank."""
        return self._worker.run(lambda: self._operations.gather_json(value, Call(call)))

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Raise on every rank, showing both values, unless all hold the same JSON facts."""
        self._team.require_same(self.gather_json(facts))

    def disown(self) -> None:
        """Close the sockets in a forked child, which must not keep this rank looking alive."""
        self.closed = True
        for peer in self._team.mesh.peers.values() if self._team.mesh else ():
            for link in (peer.control, peer.data, peer.messages):
                link.sock.close()

    def offer(self, collective: Callable[[], T]) -> T | None:
        """Make a collective call that other ranks may not make. If they do not, return None."""
        self._worker.drain()
        self._team.mode.offering = True
        try:
            return collective()
        except Declined:
            return None
        finally:
            self._team.mode.offering = False

    def use(self, communicator: Communicator, timeout_s: float) -> str | None:
        """Start carrying tensors by a communicator. On failure, every rank returns the reason."""
        self._operations.watched = watched = WatchedCommunicator(self._team, communicator)
        self._worker.run(lambda: watched.start(timeout_s))
        return watched.failure

    def send_message(self, message: Message, ranks: Sequence[int], topic: str, call: str) -> None:
        self._worker.check()
        if self.rank in ranks:
            self._to_self[topic].append(messages.copy(message))
        if self._mailbox:
            others = [self._team.members[rank] for rank in ranks if rank != self.rank]
            self._mailbox.send(message, others, topic, call + self.moment)

    def recv_message(self, rank: int, topic: str, timeout_s: float | None) -> Message:
        self._worker.check()
        if rank == self.rank or not self._mailbox:
            if not self._to_self[topic]:
                raise Misuse(f"{self.name(rank)} waits for a message that it has not sent itself.")
            return self._to_self[topic].popleft()
        message = self._mailbox.receive(
            self._team.members[rank], topic, timeout_s, f"recv{self.moment}"
        )
        if message is None:
            raise Timeout(
                f"{self.name(rank)} sent no message with that tag within {timeout_s:g} s."
            )
        return message

    def first_with_mail(
        self, sources: Sequence[tuple[int, str]], timeout_s: float | None
    ) -> int | None:
        """Of these other ranks and topics, the first that has a message for `recv_message`."""
        self._worker.check()
        mailbox, members = self._mailbox, self._team.members
        assert mailbox
        boxes = [(members[rank], topic) for rank, topic in sources]
        return self._worker.wait(
            lambda: mailbox.first_with_mail(boxes, timeout_s, f"recv{self.moment}")
        )

    def _send(self, x: Any, dsts: Iterable[int], tag: int | str, call: str) -> None:
        ranks = list(dict.fromkeys(map(self._rank, dsts)))
        self.send_message(messages.write(x), ranks, self._topic(tag), call)

    def _topic(self, tag: int | str) -> str:
        return json.dumps([self._team.context, tag if isinstance(tag, str) else int(tag)])

    def _reduce(self, leaves: Leaves, op: str, weight: float, wire: Wire, async_op: bool) -> Any:
        if wire not in (None, "bf16"):
            raise Misuse(f'wire must be None or "bf16", not {wire!r}.')
        operations, narrow = self._operations, wire is not None
        return self._run(
            lambda: operations.all_reduce(leaves, op, weight, narrow), leaves, async_op
        )

    def _run(self, work: Callable[[], dict[str, Array]], leaves: Leaves, async_op: bool) -> Any:
        if not async_op and not self._operations.communicator:
            return leaves.rebuild(self._worker.run(work))
        carrier = self._operations.communicator and self._operations.communicator.communicator.xp
        for leaf in leaves.all:
            if not (carrier and leaf.is_on(carrier)):
                leaf.host()  # Here, since another thread must not touch the caller's device.

        def evaluated() -> dict[str, Array]:
            results = work()
            for x in results.values():  # MLX's lazy arrays belong to the thread that made them.
                arrays_of(x).eval(x)
            return results

        return self._start(evaluated, leaves.rebuild, async_op)

    def _start(self, work: Callable[[], T], finish: Callable[[T], Any], async_op: bool) -> Any:
        return self._worker.submit(work, finish) if async_op else finish(self._worker.run(work))

    def _arrays(self) -> Arrays:
        return NUMPY if self.backend == "numpy" else attach(self.backend, self._device)

    def _rank(self, rank: int) -> int:
        if not isinstance(rank, numbers.Integral) or not 0 <= rank < self.size:
            raise Misuse(f"There is no rank {rank!r} in a group of {self.size}.")
        return int(rank)

    def failure_of(self, error: BaseException | None) -> Failure | None:
        """What to tell the others, so that all blame the rank that failed first."""
        if isinstance(error, PeerLost):
            return Failure(error.rank, str(error))
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return None
        interrupted = isinstance(error, KeyboardInterrupt)
        what = "was interrupted" if interrupted else f"failed: {str(error) or type(error).__name__}"
        return Failure(self.rank, f"{self.name(self.rank)} {what}")


def _checked(op: str) -> str:
    if op not in OPS:
        raise Misuse(f"op must be one of {', '.join(OPS)}, not {op!r}.")
    return op
