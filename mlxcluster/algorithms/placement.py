"""Which ranks hold a tensor, and scattering and gathering tensors one at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from mlxcluster.arrays import Array, Host, arrays_of
from mlxcluster.collectives import Group
from mlxcluster.collectives.schedules import split

# On one rank, on all of them, or flattened and cut as `numpy.array_split` does.
TensorPlacement: TypeAlias = int | Literal["replicated", "sharded"]


def slice_of(x: Array, rank: int, size: int) -> Array:
    return x.reshape(-1)[split(math.prod(x.shape), size)[rank]]


def scatter(
    group: Group,
    placement: TensorPlacement,
    shape: Sequence[int],
    read: Callable[[], Host],
    root: int,
) -> Host | None:
    """This rank's part of a float32 tensor that only `root` can read."""
    whole = np.asarray(read(), np.float32).reshape(shape) if group.rank == root else None
    if group.size == 1:
        return slice_of(whole, 0, 1) if placement == "sharded" else whole
    if placement == "replicated":
        return group.broadcast(np.empty(shape, np.float32) if whole is None else whole, root=root)
    parts: list[list[Host]] = [[] for _ in range(group.size)]
    for rank, part in enumerate(parts):
        if whole is not None and placement in ("sharded", rank):
            part.append(slice_of(whole, rank, group.size) if placement == "sharded" else whole)
    return next(iter(group.all_to_all(parts)[root]), None)


def gather(
    group: Group, placement: TensorPlacement, shape: Sequence[int], mine: Array | None
) -> Host | None:
    """The whole tensor, on rank 0 alone."""
    is_wanted = placement in ("sharded", group.rank) or (
        placement == "replicated" and group.rank == 0
    )
    part = [arrays_of(mine).to_host(mine)] if is_wanted else []
    if placement not in ("replicated", 0) and group.size > 1:
        received = group.all_to_all([part if rank == 0 else [] for rank in range(group.size)])
        part = [x for theirs in received for x in theirs]
    if group.rank:
        return None
    return (np.concatenate(part) if len(part) > 1 else part[0]).reshape(shape)
