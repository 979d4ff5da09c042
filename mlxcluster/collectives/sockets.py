"""Collectives on one bucket, over our own sockets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlxcluster.arrays import NUMPY, Array, Host
from mlxcluster.collectives import schedules
from mlxcluster.collectives.leaves import HALF, Bucket
from mlxcluster.collectives.team import Team

OPS: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}
# A large array is reduced a segment at a time, which bounds the copies that a cast needs, and
# leaves a part's total in the CPU's cache until it is sent.
SEGMENT_ELEMENTS = 1 << 21
PIECE_BYTES = 1 << 20
UNSTATED = -1.0  # The weight of a rank that gave none.


class Reduction(NamedTuple):
    op: str
    weights: Sequence[float]  # By rank. Only a mean uses them.
    bf16_wire: bool = False

    def factors(self) -> tuple[Sequence[float] | None, float]:
        """What each rank's input is multiplied by, if anything, and the total divided by."""
        if self.op != "mean":
            return None, 1
        stated = [weight for weight in self.weights if weight > 0]
        usual = sum(stated) / len(stated) if stated else 1.0
        weights = [usual if weight == UNSTATED else weight for weight in self.weights]
        if min(weights) == max(weights) > 0:
            return None, len(weights)
        return [weight / (sum(weights) or 1) for weight in weights], 1

    def wire_dtype(self, dtype: str) -> str:
        return "bfloat16" if self.bf16_wire and dtype == "float32" else dtype


def wide(dtype: str) -> str:
    return "float32" if dtype in HALF else dtype


def reduce_locally(inputs: Sequence[Host], dtype: str, how: Reduction) -> Host:
    """Every rank combines all the inputs, in one order, and so gets the same bits."""
    scales, divisor = how.factors()
    if scales:
        inputs = [_scaled(x, scale, wide(dtype)) for x, scale in zip(inputs, scales, strict=True)]
    op = OPS[how.op]
    if dtype in HALF or len(inputs) == 1:
        total, rest = inputs[0].astype(wide(dtype)), inputs[1:]
    else:
        total, rest = op(inputs[0], inputs[1]), inputs[2:]
    for x in rest:
        op(total, x, out=total, dtype=total.dtype)
    if divisor != 1:
        total /= divisor
    return total.astype(dtype) if dtype in HALF else total


class Sockets:
    def __init__(self, team: Team) -> None:
        self._team = team

    def all_reduce(self, bucket: Bucket, how: Reduction) -> Array:
        source = bucket.host()
        out, result = (source, lambda: source) if bucket.is_fused else self._room(bucket)
        team, (scales, divisor) = self._team, how.factors()
        for start in range(0, source.size, SEGMENT_ELEMENTS):
            mine, target = (x[start : start + SEGMENT_ELEMENTS] for x in (source, out))
            if scales:
                mine = _scaled(mine, scales[team.rank], wide(bucket.dtype))
            if how.wire_dtype(bucket.dtype) != bucket.dtype:
                mine = mine.astype("bfloat16")
            wire = np.dtype(how.wire_dtype(bucket.dtype))
            # The owner must round its part exactly as the copies that it sends.
            shared = target if target.dtype == wire else np.empty(mine.size, wire)
            total = shared if wire.itemsize != 2 else np.empty(mine.size, wide(wire.name))
            plan = schedules.choose(team.rank, team.ring, mine.size, mine.itemsize, team.even_links)
            team.combine(plan.scatter, mine, total, OPS[how.op])
            if divisor != 1:
                total[plan.own] /= divisor
            if total is not shared:
                shared[plan.own] = total[plan.own]
            team.copy(plan.gather, shared)
            if shared is not target:
                target[:] = shared
        return result()

    def reduce_scatter(self, bucket: Bucket, parts: Sequence[slice], how: Reduction) -> Array:
        """This rank's part of the total. Half the traffic of an all-reduce."""
        team, source, whole = self._team, bucket.host(), parts[self._team.rank]
        out, result = self._room(bucket, whole.stop - whole.start)
        step = SEGMENT_ELEMENTS // team.size
        for at in range(0, max(part.stop - part.start for part in parts), step):
            pieces = [source[part][at : at + step] for part in parts]
            mine, cuts = np.concatenate(pieces), schedules.consecutive([x.size for x in pieces])
            total = np.empty(mine.size, wide(bucket.dtype))
            rounds = (
                schedules.pairwise_reduce_scatter(team.rank, cuts)
                if team.even_links
                else schedules.ring_reduce_scatter(team.rank, team.ring, cuts)
            )
            team.combine(rounds, mine, total, OPS[how.op])
            own, divisor = total[cuts[team.rank]], how.factors()[1]
            out[at : at + step] = own if divisor == 1 else own / divisor
        return result()

    def broadcast(self, bucket: Bucket, root: int) -> Array:
        team, (out, result) = self._team, self._room(bucket)
        if team.rank == root:
            np.concatenate([leaf.host() for leaf in bucket.leaves], out=out)
        if team.even_links and out.nbytes <= schedules.RING_BYTES:
            rounds = schedules.tree_broadcast(team.rank, team.size, out.size, root)
        else:
            pieces = schedules.split(out.size, out.nbytes // PIECE_BYTES + 1)
            rounds = schedules.chain_broadcast(team.rank, team.ring, pieces, root)
        team.copy(rounds, out)
        return result()

    def all_gather(self, bucket: Bucket, sizes: Sequence[int]) -> Array:
        """Every rank's bucket, one after the other."""
        team, (out, result) = self._team, self._room(bucket, sum(sizes))
        parts = schedules.consecutive(sizes)
        np.concatenate([leaf.host() for leaf in bucket.leaves], out=out[parts[team.rank]])
        team.copy(schedules.ring_all_gather(team.rank, team.ring, parts), out)
        return result()

    def _room(self, bucket: Bucket, size: int | None = None) -> tuple[Host, Callable[[], Array]]:
        """A buffer for a result. Only the caller's thread may make MLX arrays, as streams are per
        thread."""
        small = bucket.is_fused or bucket.size < 1 << 16
        xp = NUMPY if small or self._team.mode.in_background else bucket.leaves[0].xp
        return xp.staging(bucket.size if size is None else size, bucket.dtype)


def _scaled(x: Host, scale: float, dtype: str) -> Host:
    """A weight of 0 gives zeros even from NaN, which is what the mean of no examples is."""
    return np.multiply(x, scale, dtype=dtype) if scale else np.zeros(x.size, dtype)
