"""Splitting each batch among the ranks, so that any fleet takes the steps of one process."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from mlxcluster.arrays import arrays_of, pytree
from mlxcluster.collectives import Group
from mlxcluster.collectives.schedules import split
from mlxcluster.errors import Misuse
from mlxcluster.jobs.functions.values import is_array

log = logging.getLogger(__name__)


class Share(NamedTuple):
    """One rank's part of a batch. With a `size` of 0, `batch` is a stand-in that does not count."""

    batch: Any
    size: int
    whole: int


def cut(whole: int, group: Group) -> tuple[slice, int]:
    """This rank's slice of a batch, as `numpy.array_split` has it, and its size."""
    mine = split(whole, group.size)[group.rank]
    size = mine.stop - mine.start
    return mine if size else slice(1), size


def sliced(data: Any, group: Group, *, is_first_pass: bool) -> Iterator[Share]:
    """For any iterable of batches, or function that gives one. Every rank goes through it all."""
    for number, batch in enumerate(data() if callable(data) else data):
        arrays = [x for x in pytree.flatten(batch).values() if is_array(x) and x.ndim]
        whole = arrays[0].shape[0] if arrays else 1
        if group.size == 1:
            yield Share(batch, whole, whole)
            continue
        if not arrays:
            raise Misuse(f"A batch of type {type(batch).__name__} has no array to cut among ranks.")
        if is_first_pass and not number and len(set(group.gather_json(digest(batch)))) > 1:
            log.warning(
                "The ranks' first batches differ, so some examples are used twice and some not at "
                "all. Seed whatever shuffles or makes the data."
            )
        stretch, size = cut(whole, group)
        yield Share(_part(batch, stretch, whole), size, whole)


def digest(value: Any) -> str:
    """A hash of its arrays and numbers."""
    found = hashlib.sha256()
    for x in pytree.flatten(value).values():
        if is_array(x):
            found.update(arrays_of(x).to_host(x).tobytes())
        elif isinstance(x, int | float):
            found.update(repr(x).encode())
    return found.hexdigest()


def _part(x: Any, stretch: slice, whole: int) -> Any:
    if is_array(x):
        return x[stretch] if x.ndim and x.shape[0] == whole else x
    if isinstance(x, Mapping):
        return {key: _part(value, stretch, whole) for key, value in x.items()}
    if not isinstance(x, list | tuple):
        return x
    if len(x) == whole and all(isinstance(item, str) for item in x):
        return x[stretch]
    return getattr(x, "_make", type(x))(_part(item, stretch, whole) for item in x)
