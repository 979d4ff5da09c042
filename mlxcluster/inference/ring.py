"""`Ring`: the ranks that hold one model between them, and the messages that they pass.

Activations go from rank to rank in the order of the layers, and then on to the first again. That
one holds both the embedding and the head, so a tied pair exists once and no logits travel.
Gradients go the other way round. A hop costs the model's width for each token.

The first rank decides everything, and the others relay. Links keep their order, so every stage
sees the same batches. A rank that holds the whole model is a ring of one, and copies nothing.
"""

import enum
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from mlxcluster.arrays import NUMPY, Array, Arrays
from mlxcluster.collectives import Group, messages
from mlxcluster.errors import Timeout
from mlxcluster.transport.mailbox import Message

T = TypeVar("T")


class Way(enum.Enum):
    FORWARD = 1
    BACKWARD = -1


class Arrival(NamedTuple):
    way: Way
    note: Any  # JSON.
    array: Array | None


class Ring:
    """One rank's place among these `ranks`. A spare rank has a ring of none."""

    def __init__(self, group: Group | None = None, ranks: Sequence[int] = (0,)) -> None:
        self._group, self.ranks, self.size = group or Group(), ranks, len(ranks)
        self.place = ranks.index(self._group.rank) if ranks else 0
        self.is_first = self._group.rank in ranks[:1]
        self.is_last = self._group.rank in ranks[-1:]
        # What the other ranks do when the first `calls` for it, by name.
        self.relays: dict[str, Callable[[], None]] = {}
        self._to_self = {way: deque[Arrival]() for way in Way}

    def lead(self, work: Callable[[], T]) -> T | None:
        """The first rank does the work and gets its result. The others relay for it meanwhile."""
        if self.is_first:
            result = work()
            self.call(None)
            return result
        while self.size and (name := self.share(None)):
            self.relays[name]()
        return None

    def call(self, name: str | None) -> None:
        """Within `lead`, have the other ranks run that relay."""
        self.share(name)

    def share(self, value: T) -> T:
        """The first rank's value, on every rank. Every task of the ring begins with this."""
        for arrivals in self._to_self.values():  # A task that ran out of memory may have left some.
            arrivals.clear()
        if not self.is_first:
            value = self.receive(NUMPY, Way.FORWARD).note
        self.pass_on(value)
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value in the ring's order, on every rank."""
        if not self.size:
            return []
        earlier = [] if self.is_first else self.receive(NUMPY, Way.FORWARD).note
        self.send(Way.FORWARD, [*earlier, value])
        return self.share(self.receive(NUMPY, Way.FORWARD).note if self.is_first else [])

    def pass_on(self, note: Any) -> None:
        """Send forward what need not come back to the first rank."""
        if not self.is_last:
            self.send(Way.FORWARD, note)

    def send(self, way: Way, note: Any, array: Array | None = None) -> None:
        if self.size == 1:
            return self._to_self[way].append(Arrival(way, note, array))
        enclosed = Message(None, ()) if array is None else messages.write(array)
        message = Message([note, enclosed.about], enclosed.parts)
        self._group.send_message(message, [self._neighbour(way.value)], way.name, "a pipeline")

    def has_arrived(self, way: Way) -> bool:
        return self._first_to_arrive([way], 0) is not None

    def receive(self, xp: Arrays, *ways: Way, timeout_s: float | None = None) -> Arrival:
        """What comes by any of these ways, the earlier ones first.

        With no `timeout_s`, a rank that stalls counts as lost.
        """
        if (way := self._first_to_arrive(ways, timeout_s)) is None:
            raise Timeout("Nothing has come from the other stages.")
        if self.size == 1:
            return self._to_self[way].popleft()
        sender = self._neighbour(-way.value)
        (note, about), parts = self._group.recv_message(sender, way.name, None)
        if about is None:
            return Arrival(way, note, None)
        message, name = Message(about, parts), self._group.name(sender)
        return Arrival(way, note, messages.read(message, lambda _, x: xp.adopt(x), name))

    def _first_to_arrive(self, ways: Sequence[Way], timeout_s: float | None) -> Way | None:
        if self.size == 1:
            return next((way for way in ways if self._to_self[way]), None)
        sources = [(self._neighbour(-way.value), way.name) for way in ways]
        first = self._group.first_with_mail(sources, timeout_s)
        return None if first is None else ways[first]

    def _neighbour(self, step: int) -> int:
        return self.ranks[(self.place + step) % self.size]
