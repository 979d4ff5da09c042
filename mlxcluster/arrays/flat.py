"""`Flat`: named tensors in a few buffers, so that an elementwise operation on all is a few kernels.

A LoRA adapter has hundreds of tensors, and a GPU takes longer to launch a kernel for one than to
run it. So the small tensors lie end to end in one buffer. A large one is a buffer of its own, since
joining it would cost a copy and save nothing.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mlxcluster.arrays.protocol import Array, Arrays, Params

LARGE_ELEMENTS = 1 << 18
_JOINED = ""


class Packing:
    """Where each tensor lies. The same names and shapes give the same object."""

    def __init__(self, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> None:
        self.shapes = dict(shapes)
        small = {name: math.prod(shape) for name, shape in shapes}
        small = {name: size for name, size in small.items() if size < LARGE_ELEMENTS}
        ends = zip(small, itertools.accumulate(small.values()), strict=True)
        self.places = {name: slice(end - small[name], end) for name, end in ends}


_packing_of = functools.lru_cache(maxsize=16)(Packing)


class Flat(Mapping[str, Array]):
    """It stands in for a dict of its tensors, which are views that are made when asked for."""

    def __init__(self, xp: Arrays, packing: Packing, buffers: Params) -> None:
        self.xp, self.packing, self.buffers = xp, packing, buffers

    @classmethod
    def of(cls, xp: Arrays, tensors: Mapping[str, Array]) -> "Flat":
        """The tensors must have one dtype."""
        if isinstance(tensors, Flat):
            return tensors
        packing = _packing_of(tuple((name, tuple(tensors[name].shape)) for name in sorted(tensors)))
        buffers = {name: tensors[name] for name in packing.shapes if name not in packing.places}
        if packing.places:
            buffers[_JOINED] = xp.concat([tensors[name].reshape(-1) for name in packing.places])
        return cls(xp, packing, buffers)

    @classmethod
    def full(
        cls, xp: Arrays, shapes: Mapping[str, tuple[int, ...]], values: Mapping[str, float]
    ) -> "Flat":
        """A constant for each tensor, as an operand of `map`. A large tensor's is one number."""
        packing = _packing_of(tuple(sorted(shapes.items())))
        buffers = {n: np.array(x) for n, x in values.items() if n not in packing.places}
        sizes = [place.stop - place.start for place in packing.places.values()]
        buffers[_JOINED] = np.repeat([values[name] for name in packing.places], sizes)
        return cls(xp, packing, {key: xp.asarray(x) for key, x in buffers.items()})

    def like(self, buffers: Params) -> Any:
        return Flat(self.xp, self.packing, buffers)

    def map(self, f: Callable[..., Array], *others: "Flat") -> "Flat":
        """An elementwise function of these tensors and the others' of the same names."""
        buffers = self.buffers.items()
        return self.like({key: f(x, *(o.buffers[key] for o in others)) for key, x in buffers})

    def runs(self, key: Callable[[str], Any]) -> Iterator[tuple[list[Any], Array]]:
        """All elements, as a few matrices with their rows' keys. A row is tensors of one key."""
        places, runs = self.packing.places, []
        for found, (*names,) in itertools.groupby(places, key):
            runs.append((found, places[names[0]].start, places[names[-1]].stop))
        for size, alike in itertools.groupby(runs, lambda run: run[2] - run[1]):
            keys, starts, stops = zip(*alike, strict=True)
            yield list(keys), self.buffers[_JOINED][starts[0] : stops[-1]].reshape(len(keys), size)
        for name in (name for name in self.packing.shapes if name not in places):
            yield [key(name)], self.buffers[name].reshape(1, -1)

    def update(self, tensors: Mapping[str, Array]) -> None:
        self.buffers = Flat.of(self.xp, {**self, **tensors}).buffers
        self.xp.eval(self)

    def __getitem__(self, name: str) -> Array:
        if (place := self.packing.places.get(name)) is None:
            return self.buffers[name]
        return self.buffers[_JOINED][place].reshape(self.packing.shapes[name])

    def __contains__(self, name: object) -> bool:
        return name in self.packing.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.packing.shapes)

    def __len__(self) -> int:
        return len(self.packing.shapes)

    def __or__(self, other: Mapping[str, Array]) -> Mapping[str, Array]:
        return {**self, **other} if other else self

    def __ror__(self, other: Mapping[str, Array]) -> Mapping[str, Array]:
        return {**other, **self} if other else self


def with_buffers(tree: Any) -> Any:
    """A pytree of the same arrays, with each `Flat` replaced by its buffers."""
    if type(tree) is Flat:
        return tree.buffers
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [with_buffers(x) for x in tree] if isinstance(tree, list | tuple) else tree
