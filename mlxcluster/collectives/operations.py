"""Collectives on the leaves of a pytree: check the call's header, then transfer each bucket.

Small pytrees are inlined in the header exchange, one round in all. Otherwise each bucket goes
through the communicator if there is one that supports it, and else over the sockets.
"""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, arrays_of
from mlxcluster.collectives import schedules
from mlxcluster.collectives.leaves import ITEM_BYTES, Bucket, Leaf, Leaves, into_buckets, raw
from mlxcluster.collectives.sockets import Reduction, Sockets, reduce_locally
from mlxcluster.collectives.team import Call, Team
from mlxcluster.collectives.watched import WatchedCommunicator
from mlxcluster.transport.link import READ, WRITE, Steps
from mlxcluster.transport.mailbox import MAX_PART_BYTES, Message

# The most that a rank inlines, summed over its peers.
INLINE_BYTES = 1 << 17

ByPath = dict[str, Array]


class Operations:
    def __init__(self, team: Team) -> None:
        self.team = team
        self.watched: WatchedCommunicator | None = None
        self._sockets = Sockets(team)

    @property
    def communicator(self) -> WatchedCommunicator | None:
        return self.watched if self.watched and not self.watched.failure else None

    def all_reduce(self, leaves: Leaves, op: str, weight: float, bf16_wire: bool) -> ByPath:
        options = ("op", op), ("wire", "bf16" if bf16_wire else "exact")
        call, results = Call("all_reduce", options, leaves.signature()), ByPath()
        if not bf16_wire and not self.communicator and _fits_opening(call, self.team.size):
            return self._reduce_in_opening(call, leaves.all, op, weight)
        how = Reduction(op, self.team.open(call, (), weight)[1], bf16_wire)
        for bucket in into_buckets(leaves.all):
            results |= bucket.cut(self._reduce(bucket, how))
        return results

    def reduce_scatter(self, leaves: Leaves, op: str) -> ByPath:
        team, results = self.team, ByPath()
        call = Call("reduce_scatter", (("op", op),), leaves.signature())
        how = Reduction(op, team.open(call)[1])
        for bucket in into_buckets(leaves.all):
            if bucket.is_fused or self.communicator or team.size == 1:
                for path, total in bucket.cut(self._reduce(bucket, how)).items():
                    mine = total[schedules.split(total.shape[0], team.size)[team.rank]]
                    results[path] = arrays_of(mine).concat([mine])  # A copy, to free the rest.
                continue
            [leaf] = bucket.leaves
            rows = [part.stop - part.start for part in schedules.split(leaf.shape[0], team.size)]
            parts = schedules.consecutive([count * _row_size(leaf) for count in rows])
            flat = self._sockets.reduce_scatter(bucket, parts, how)
            results[leaf.path] = flat.reshape((rows[team.rank], *leaf.shape[1:]))
        return results

    def broadcast(self, leaves: Leaves, root: int) -> ByPath:
        self.team.open(Call("broadcast", (("root", root),), leaves.signature()))
        results: ByPath = {}
        for bucket in into_buckets(leaves.all):
            flat = self.communicator.broadcast(bucket, root) if self.communicator else None
            results |= bucket.cut(self._sockets.broadcast(bucket, root) if flat is None else flat)
        return results

    def all_gather(self, leaves: Leaves) -> ByPath:
        arrays = tuple(
            (x.path, x.dtype, ("n", *x.shape[1:]) if x.shape else ()) for x in leaves.all
        )
        mine = [leaf.shape[0] if leaf.shape else 1 for leaf in leaves.all]
        by_rank = self.gather_json(mine, Call("all_gather", (), arrays))
        rows = {leaf.path: [theirs[i] for theirs in by_rank] for i, leaf in enumerate(leaves.all)}
        sizes = {leaf.path: [n * _row_size(leaf) for n in rows[leaf.path]] for leaf in leaves.all}
        results: ByPath = {}
        for bucket in into_buckets(leaves.all, [sum(each) for each in sizes.values()]):
            table = np.array([sizes[leaf.path] for leaf in bucket.leaves]).T  # Rank by leaf.
            totals = table.sum(1).tolist()
            flat = self.communicator.all_gather(bucket, totals) if self.communicator else None
            flat = self._sockets.all_gather(bucket, totals) if flat is None else flat
            places = schedules.consecutive(table.ravel().tolist())
            for i, leaf in enumerate(bucket.leaves):
                pieces = [flat[place] for place in places[i :: len(bucket.leaves)]]
                joined = arrays_of(flat).concat(pieces) if bucket.is_fused else flat
                results[leaf.path] = joined.reshape((sum(rows[leaf.path]), *leaf.shape[1:]))
        return results

    def all_to_all(self, messages: Sequence[Message]) -> list[Message]:
        """What each rank addressed to this one. This rank's own is passed through."""
        team = self.team

        def write(rank: int) -> Steps[None]:
            about, parts = messages[rank]
            for part in (json.dumps([about, len(parts)]).encode(), *parts):
                yield from team.link(rank).write(part)

        def read(rank: int) -> Steps[Message]:
            about, count = json.loads(bytes((yield from team.link(rank).read(MAX_PART_BYTES))[1]))
            parts = []
            for _ in range(count):
                parts.append((yield from team.link(rank).read(MAX_PART_BYTES))[1])
            return Message(about, parts)

        team.open(Call("all_to_all"))
        reads: list[tuple[int, int, Steps[Any]]] = [(r, READ, read(r)) for r in team.others]
        received = team.exchange(reads + [(r, WRITE, write(r)) for r in team.others])[: len(reads)]
        received.insert(team.rank, messages[team.rank])
        return received

    def gather_json(self, value: Any, call: Call) -> list[Any]:
        return [json.loads(bytes(x)) for x in self.team.open(call, [json.dumps(value).encode()])[0]]

    def _reduce(self, bucket: Bucket, how: Reduction) -> Array:
        if self.team.size == 1:
            return reduce_locally([bucket.host()], bucket.dtype, how)
        flat = self.communicator.all_reduce(bucket, how) if self.communicator else None
        return self._sockets.all_reduce(bucket, how) if flat is None else flat

    def _reduce_in_opening(self, call: Call, leaves: list[Leaf], op: str, weight: float) -> ByPath:
        # A fast path for the commonest case, where Python's overhead dominates.
        if len(leaves) == 1:
            [leaf] = leaves
            payloads, weights = self.team.open(call, [raw(leaf.host())], weight)
            inputs = [np.frombuffer(x, leaf.host().dtype) for x in payloads]
            total = reduce_locally(inputs, leaf.dtype, Reduction(op, weights))
            return {leaf.path: total.reshape(leaf.shape)}
        buckets, results, offset = into_buckets(leaves), ByPath(), 0
        inline = [raw(leaf.host()) for bucket in buckets for leaf in bucket.leaves]
        payloads, weights = self.team.open(call, inline, weight)
        for bucket in buckets:
            inputs = [np.frombuffer(x, bucket.dtype, bucket.size, offset) for x in payloads]
            results |= bucket.cut(reduce_locally(inputs, bucket.dtype, Reduction(op, weights)))
            offset += inputs[0].nbytes
        return results


@functools.lru_cache(maxsize=256)
def _fits_opening(call: Call, size: int) -> bool:
    sizes = (math.prod(shape) * ITEM_BYTES[dtype] for _, dtype, shape in call.arrays)
    return sum(sizes) * max(size - 1, 1) <= INLINE_BYTES


def _row_size(leaf: Leaf) -> int:
    return math.prod(leaf.shape[1:])
