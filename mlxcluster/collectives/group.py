"""`Group`: the ranks of a job, and what they can do together.

Every collective opens with the ranks telling each other what they are about to do. That
costs one small message per peer, and turns a mismatch into an error instead of a hang or
a wrong sum.
"""

import json
import socket
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Literal, TypeVar

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.collectives import schedules
from mlxcluster.collectives.packing import Packed
from mlxcluster.errors import Mismatch, PeerLost
from mlxcluster.transport.liveness import Failure
from mlxcluster.transport.mesh import Mesh

T = TypeVar("T")

_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}


class Group:
    """Without a mesh, a group of one."""

    def __init__(self, mesh: Mesh | None = None) -> None:
        self._mesh = mesh
        self.rank = mesh.me.rank if mesh else 0
        self.size = mesh.me.size if mesh else 1
        # Set by the caller, to say in errors when a failure happened: " at step 12".
        self.moment = ""

    @property
    def bytes_sent(self) -> int:
        return self._mesh.bytes_sent if self._mesh else 0

    def name(self, rank: int) -> str:
        if self._mesh and rank != self.rank:
            return str(self._mesh.peers[rank])
        return f"rank {rank} ({socket.gethostname()})"

    def all_reduce(self, x: T, *, op: Literal["sum", "max", "min"] = "sum") -> T:
        """Combine a nest across ranks. Every rank gets the same bits."""
        if self.size == 1:
            return x
        packed = Packed(x, widen=True)
        self._begin("all_reduce", {"op": op, **_describe(packed)})
        for buffer in packed.buffers:
            rounds = schedules.ring_all_reduce(self.rank, self.size, buffer.size)
            self._follow(rounds, buffer, "all_reduce", _COMBINE[op])
        return packed.unpack()

    def broadcast(self, x: T, *, root: int = 0) -> T:
        """The root's nest. The others pass one of the same shapes, whose values are ignored."""
        if not 0 <= root < self.size:
            raise ValueError(f"There is no rank {root} in a group of {self.size}.")
        if self.size == 1:
            return x
        packed = Packed(x)
        self._begin("broadcast", {"root": root, **_describe(packed)})
        for buffer in packed.buffers:
            rounds = schedules.tree_broadcast(self.rank, self.size, buffer.size, root)
            self._follow(rounds, buffer, "broadcast")
        return packed.unpack()

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank, on every rank."""
        self._begin("gather", {})
        return self._share(value, "gather")

    def barrier(self) -> None:
        self._begin("barrier", {})

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Raise on every rank, showing both values, unless all hold the same JSON facts."""
        self._begin("agree", facts)

    def __enter__(self) -> "Group":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Leave the job, telling the others why."""
        failure = None
        if isinstance(error, PeerLost):
            failure = Failure(error.rank, str(error))
        elif error is not None:
            what = "was interrupted" if kind is KeyboardInterrupt else f"failed: {error}"
            failure = Failure(self.rank, f"{self.name(self.rank)} {what}")
        if self._mesh:
            self._mesh.close(failure)

    def _begin(self, call: str, details: Mapping[str, Any]) -> None:
        first, *others = self._share({"the collective": call, **details}, call)
        for rank, theirs in enumerate(others, 1):
            for key in first | theirs:
                if first.get(key) != theirs.get(key):
                    raise Mismatch(
                        f"Ranks differ in {key}{self.moment}: "
                        f"{self.name(0)} has {first.get(key, 'none')}, "
                        f"and {self.name(rank)} has {theirs.get(key, 'none')}."
                    )

    def _share(self, value: Any, call: str) -> list[Any]:
        payloads = {self.rank: memoryview(json.dumps(value).encode())}
        if self._mesh:
            send = dict.fromkeys(self._mesh.peers, payloads[self.rank])
            payloads |= self._mesh.exchange(send, dict.fromkeys(send), call + self.moment)
        return [json.loads(bytes(payloads[rank])) for rank in range(self.size)]

    def _follow(
        self, rounds: list[schedules.Round], buffer: Host, call: str, combine: np.ufunc = np.add
    ) -> None:
        assert self._mesh
        for send_to, send, receive_from, receive, reduce in rounds:
            part = buffer[receive]
            arrival = np.empty_like(part) if reduce else part
            self._mesh.exchange(
                {} if send_to is None else {send_to: _bytes(buffer[send])},
                {} if receive_from is None else {receive_from: _bytes(arrival)},
                call + self.moment,
            )
            if reduce:
                with np.errstate(all="ignore"):  # Overflow is for the caller to judge.
                    combine(part, arrival, out=part)


def _describe(packed: Packed) -> dict[str, str]:
    return {f"the array {path}".strip(): layout for path, layout in packed.layout.items()}


def _bytes(flat: Host) -> memoryview:
    return flat.view(np.uint8).data
