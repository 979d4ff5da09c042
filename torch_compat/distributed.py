"""The functions of `torch.distributed` that a data-parallel script needs, on our group."""

from collections.abc import Sized
from datetime import timedelta
from typing import Any

import torch
from torch.utils import data

from mlxcluster import Group, init
from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.cluster.program import current


def init_process_group(
    backend: str | None = None, *, timeout: timedelta | float | None = None
) -> Group:
    """Join the job. `backend`, such as "nccl", is ignored: `--transport` decides that."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    group = init(backend="torch", timeout=seconds)
    if group.backend == "torch" and group.device.startswith("cuda"):
        torch.cuda.set_device(group.device)
    return group


def destroy_process_group() -> None:
    if group := current():
        group.close()


def get_rank() -> int:
    return (current() or read_rank_env()).rank


def get_world_size() -> int:
    return (current() or read_rank_env()).size


def barrier() -> None:
    world().barrier()


def all_reduce(tensor: torch.Tensor, op: Any = "sum") -> torch.Tensor:
    """Reduce in place, and return the tensor. `op` is sum, mean, avg, max, min or a ReduceOp."""
    name: Any = str(getattr(op, "name", op)).lower().replace("avg", "mean")
    with torch.no_grad():
        return tensor.copy_(world().all_reduce(tensor, op=name))


def world() -> Group:
    """The job's group, joined on first use, so a rank that forgot to join cannot train alone."""
    return current() or init_process_group()


class DistributedSampler(data.DistributedSampler[int]):
    """torch's own, with our rank and size. It pads the ranks' shares to one length."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        size = get_world_size() if num_replicas is None else num_replicas
        sized: Any = dataset
        super().__init__(
            sized, size, get_rank() if rank is None else rank, shuffle, seed, drop_last
        )
