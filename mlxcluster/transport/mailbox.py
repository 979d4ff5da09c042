"""Point-to-point and multicast messages, outside the order of collectives.

A thread per peer receives messages as they come, so a send never waits for its `recv`, and two
ranks can send to each other at once. A multicast goes down a binomial tree, in which each
receiver's thread relays it. Receivers below the first level get a notice straight from the sender,
which keeps that sender's messages in order.
"""

import contextlib
import itertools
import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from mlxcluster.errors import PeerLost
from mlxcluster.transport import frames
from mlxcluster.transport.connect import Peer
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import READ, WRITE, Bytes, Steps
from mlxcluster.transport.mesh import POLL_S, Mesh, Transfer

MAX_ENVELOPE_BYTES = 1 << 26
MAX_PART_BYTES = 1 << 38
# With this much unclaimed, senders are held back until this rank sends or receives.
MAX_UNCLAIMED_BYTES = 1 << 30


class Message(NamedTuple):
    about: Any  # JSON.
    parts: Sequence[Bytes]


class _Notice(NamedTuple):
    serial: int
    via: int


class Mailbox:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._serials = itertools.count()
        self._writing = {rank: threading.Lock() for rank in mesh.peers}
        self._changed = threading.Condition()
        self._boxes: dict[Hashable, deque[Message | _Notice]] = defaultdict(deque)
        self._hung_up: dict[int, Exception] = {}
        self._relays: list[threading.Thread] = []
        self._unclaimed_bytes = self._askers = 0
        self._written_to: set[int] = set()
        self._closed = False
        for peer in mesh.peers.values():
            threading.Thread(
                target=self._take_in, args=(peer,), name="mailbox", daemon=True
            ).start()

    def send(self, message: Message, ranks: Sequence[int], topic: str, during: str) -> None:
        """Returns once the message's memory is free to change."""
        me = self._mesh.me.rank
        envelope = {"from": me, "topic": topic, "serial": next(self._serials)}
        for via, rank in tree_edges(me, ranks):
            if via != me:
                self._write(rank, envelope | {"via": via}, Message(None, ()), during)
        self._pass_on(envelope, message, ranks, during)

    def receive(
        self, rank: int, topic: str, timeout_s: float | None, during: str
    ) -> Message | None:
        """That rank's next message on the topic, or None after `timeout_s`."""
        since, box, source = time.monotonic(), self._box((rank, topic)), rank
        if not self._await([box], [source], since, timeout_s, during):
            return None
        if isinstance(notice := box[0], _Notice):
            if not self._await(
                [self._box((rank, notice.serial))], [notice.via], since, timeout_s, during
            ):
                return None
            box[0] = self._boxes.pop((rank, notice.serial))[0]
        with self._changed:
            message = box.popleft()
            assert isinstance(message, Message)
            self._unclaimed_bytes -= sum(map(len, message.parts))
            if not box:
                del self._boxes[rank, topic]
        return message

    def first_with_mail(
        self, sources: Sequence[tuple[int, str]], timeout_s: float | None, during: str
    ) -> int | None:
        """Of these ranks and topics, the first that has a message, or None after `timeout_s`."""
        boxes = [self._box(source) for source in sources]
        ranks = [rank for rank, _ in sources]
        self._await(boxes, ranks, time.monotonic(), timeout_s, during)
        return next((i for i, box in enumerate(boxes) if box), None)

    def close(self, *, finish: bool) -> None:
        self._closed = True
        for relay in self._relays if finish else ():
            relay.join()  # Bounded by the mesh's timeouts.
        # Closing a socket on which more arrives drops what it has yet to send. So wait for each
        # receiver to read to the end and hang up.
        for rank in self._written_to if finish else ():
            self._mesh.peers[rank].messages.stop_writing()
            with contextlib.suppress(PeerLost):
                self._await([], [rank], time.monotonic(), None, "close", blame=False)

    def _box(self, key: Hashable) -> deque[Message | _Notice]:
        with self._changed:
            return self._boxes[key]

    def _await(
        self,
        boxes: Sequence[deque[Any]],
        sources: Sequence[int],
        since: float,
        timeout_s: float | None,
        during: str,
        *,
        blame: bool = True,
    ) -> bool:
        peer = self._mesh.peers[sources[0]]
        with self._asking(), self._changed:
            while not any(boxes) and self._hung_up.keys().isdisjoint(sources):
                self._mesh.check(peer, since if timeout_s is None else time.monotonic(), during)
                left_s = POLL_S if timeout_s is None else since + timeout_s - time.monotonic()
                if left_s <= 0:
                    return False
                self._changed.wait(min(left_s, POLL_S))
        if blame and not any(boxes):
            gone = next(source for source in sources if source in self._hung_up)
            raise self._mesh.blame(self._mesh.peers[gone], self._hung_up[gone]).error(during)
        return True

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        """Lift the backpressure while this rank waits for others, or they could deadlock."""
        with self._changed:
            self._askers += 1
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._askers -= 1

    def _pass_on(
        self, envelope: dict[str, Any], message: Message, ranks: Sequence[int], during: str
    ) -> None:
        for first, *below in branches(ranks):
            self._write(first, envelope | {"below": below}, message, during)

    def _write(self, rank: int, envelope: dict[str, Any], message: Message, during: str) -> None:
        peer = self._mesh.peers[rank]
        head = {**envelope, "about": message.about, "parts": len(message.parts)}

        def steps() -> Steps[None]:
            for part in (json.dumps(head).encode(), *message.parts):
                yield from peer.messages.write(part)

        self._mesh.check(peer, time.monotonic(), during)
        self._written_to.add(rank)
        with self._writing[rank], self._asking():
            try:
                self._mesh.exchange(
                    [Transfer(peer, peer.messages, WRITE, steps())], during, spin=False
                )
            except BaseException:
                peer.messages.stop_writing()  # Half a message must not be followed by another.
                raise

    def _take_in(self, peer: Peer) -> None:
        def read(max_bytes: int) -> memoryview:
            return peer.messages.finish(peer.messages.read(max_bytes), READ, None)[1]

        try:
            while True:
                fields = {"from": int, "topic": str, "serial": int, "parts": int}
                envelope = frames.parse_object(read(MAX_ENVELOPE_BYTES), **fields)
                with self._changed:
                    while self._is_full() and not self._closed:
                        self._changed.wait(POLL_S)
                parts = [read(MAX_PART_BYTES) for _ in range(envelope["parts"])]
                self._deliver(peer, envelope, Message(envelope.get("about"), parts))
        except (OSError, FrameError, MemoryError) as error:
            too_big = FrameError("sent more than this rank has memory for")
            with self._changed:
                self._hung_up[peer.rank] = too_big if isinstance(error, MemoryError) else error
                self._changed.notify_all()
            peer.messages.close()

    def _is_full(self) -> bool:
        return self._unclaimed_bytes > MAX_UNCLAIMED_BYTES and not self._askers

    def _deliver(self, peer: Peer, envelope: dict[str, Any], message: Message) -> None:
        if below := envelope.get("below"):
            # The receiver may write to what it is given while this is still being sent.
            copy = Message(message.about, [bytes(part) for part in message.parts])
            relay = threading.Thread(target=self._relay, args=(envelope, copy, below), daemon=True)
            relay.start()
        sender = envelope["from"]
        with self._changed:
            if below:
                self._relays = [*(old for old in self._relays if old.is_alive()), relay]
            if "via" in envelope:
                self._boxes[sender, envelope["topic"]].append(
                    _Notice(envelope["serial"], envelope["via"])
                )
            else:
                place = envelope["topic"] if sender == peer.rank else envelope["serial"]
                self._boxes[sender, place].append(message)
                self._unclaimed_bytes += sum(map(len, message.parts))
            self._changed.notify_all()

    def _relay(self, envelope: dict[str, Any], message: Message, ranks: Sequence[int]) -> None:
        try:
            self._pass_on(envelope, message, ranks, "multicast")
        except PeerLost as error:
            self._mesh.liveness.fail(error.rank, str(error), relayed=True)


def branches(ranks: Sequence[int]) -> Iterator[Sequence[int]]:
    """The subtrees of a binomial tree. The first rank of each relays to the rest of it."""
    while ranks:
        half = (len(ranks) + 1) // 2
        yield ranks[:half]
        ranks = ranks[half:]


def tree_edges(root: int, ranks: Sequence[int]) -> Iterator[tuple[int, int]]:
    for first, *below in branches(ranks):
        yield root, first
        yield from tree_edges(first, below)
