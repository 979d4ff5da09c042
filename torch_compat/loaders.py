"""A DataLoader on several ranks: each loads only its own share of every batch."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from mlxcluster import Group
from mlxcluster.errors import Mismatch, Misuse
from mlxcluster.trainer.batches import Share, cut, digest
from mlxcluster.trainer.learner import is_small

_KEPT = ("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn")
_KEPT_WITH_WORKERS = ("prefetch_factor", "multiprocessing_context")


def is_indexed(data: Any) -> bool:
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise Misuse(
            f"A {type(data).__name__} gives examples, not batches. Put it in a DataLoader."
        )
    is_loader = isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)
    return is_loader and data.batch_sampler is not None


def shares(loader: Any, group: Group, seed: int, epoch: int) -> Iterator[Share]:
    """Rank 0 draws the epoch's batches from the loader's own sampler."""
    if isinstance(loader.sampler, torch.utils.data.DistributedSampler):
        raise Misuse("The Trainer shards the data itself. Drop the DistributedSampler.")
    drawn = []
    if group.rank == 0:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + epoch)
            drawn = list(loader.batch_sampler)
    if group.size > 1:
        flat = np.fromiter(itertools.chain.from_iterable(drawn), np.int64)
        flat, sizes = group.all_gather((flat, np.array([len(x) for x in drawn], np.int64)))
        drawn = [x.tolist() for x in np.split(flat, np.cumsum(sizes))[:-1]]
    cuts = [cut(len(batch), group) for batch in drawn]
    mine = [batch[stretch] for batch, (stretch, _) in zip(drawn, cuts, strict=True)]
    kept = (*_KEPT, *_KEPT_WITH_WORKERS) if loader.num_workers else _KEPT
    options = {name: getattr(loader, name) for name in kept}
    own = DataLoader(loader.dataset, batch_sampler=mine, **options)
    for batch, (_, size), whole in zip(own, cuts, drawn, strict=True):
        yield Share(batch, size, len(whole))


def pin(dataset: Any) -> dict[str, Any]:
    """Tensors and a random split are sent to the ranks. Any other data set is rebuilt there."""
    pinned: dict[str, Any] = {"length": len(dataset)}
    if type(dataset) is Subset:
        return pinned | {"indices": np.asarray(dataset.indices), "of": pin(dataset.dataset)}
    if type(dataset) is TensorDataset and is_small(dataset.tensors):
        return pinned | {"tensors": dataset.tensors}
    return pinned | {"first": _first(dataset)}


def unpin(dataset: Any, pinned: dict[str, Any]) -> None:
    if "indices" in pinned:
        dataset.indices = pinned["indices"].tolist()
        unpin(dataset.dataset, pinned["of"])
    elif "tensors" in pinned:
        dataset.tensors = pinned["tensors"]
    is_other = pinned.get("first") and _first(dataset) not in (None, pinned["first"])
    if is_other or len(dataset) != pinned["length"]:
        how = "other examples" if is_other else f"{len(dataset)} examples, not {pinned['length']},"
        raise Mismatch(
            f"On this rank the script's {type(dataset).__name__} has {how} unlike in the process "
            "that called fit. Seed whatever makes it, and check that its files are sent."
        )


def _first(dataset: Any) -> str | None:
    """The first example's digest, or None if it varies, as with random augmentation."""
    with torch.random.fork_rng(devices=[]):
        readings = {digest(dataset[0]) for _ in range(8 if len(dataset) else 0)}
    return readings.pop() if len(readings) == 1 else None
