"""Converting between a program's pytrees of arrays and the flat buffers that collectives move."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlxcluster.arrays import NUMPY, Array, Arrays, Host, arrays_of, pytree
from mlxcluster.errors import Misuse

HALF = ("float16", "bfloat16")
FLOATS = (*HALF, "float32", "float64")
ITEM_BYTES = {
    name: np.dtype(name).itemsize
    for name in (*FLOATS, "bool", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
}
# Smaller arrays are fused into buckets. Larger ones are sent without a copy.
FUSE_BELOW_BYTES = 1 << 20
BUCKET_BYTES = 1 << 24

_COMPILED = """\
A collective cannot run inside mx.compile or mx.vmap, where arrays have no values yet.
Compile the gradient and the update apart, and call the collective between them:
    state = [model.state, optimizer.state]
    gradient = mx.compile(nn.value_and_grad(model, loss_fn), inputs=state, outputs=state)
    update = mx.compile(lambda g: optimizer.update(model, g), inputs=state, outputs=state)
    loss, grads = gradient(x, y)
    update(group.average_gradients(grads))"""


@dataclass(slots=True)
class Leaf:
    path: str
    given: Any  # As the caller passed it, to say what kind the result is.
    xp: Arrays
    array: Array
    dtype: str
    shape: tuple[int, ...]
    _host: Host | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_on(self, xp: Arrays) -> bool:
        return (self.xp.name, self.xp.device) == (xp.name, xp.device)

    def host(self) -> Host:
        """Flat, and not a copy if the array is in host memory already."""
        if self._host is None:
            self._host = self.xp.to_host(self.array).reshape(-1)
        return self._host

    def restore(self, x: Array) -> Any:
        """Convert an array of any framework to the type that the caller passed."""
        if (xp := arrays_of(x)) is not self.xp:
            x = self.xp.adopt(x if xp is NUMPY else np.require(xp.to_host(x), requirements="W"))
        if self.xp is not NUMPY or isinstance(self.given, np.ndarray):
            return x
        return x[()] if isinstance(self.given, np.generic) else x.tolist()


class Leaves:
    """A pytree's arrays, evaluated, by sorted path."""

    def __init__(
        self, value: Any, *, model: Any = None, as_floats: bool = False, only_arrays: bool = False
    ) -> None:
        """With a `model`, arrays take torch's layouts. `as_floats` converts whole numbers."""
        self._value = value
        self._axes: dict[str, tuple[int, ...]] = {}
        self.all = [
            _leaf(path, x, as_floats)
            for path, x in pytree.flatten(value).items()
            if not (only_arrays and is_constant(x))
        ]
        if model is not None and self.all:
            self._transpose(self.all[0].xp.channels_first(model))
        # Evaluated here and together, since Metal times out on work that waits for the network.
        if lazy := [leaf for leaf in self.all if leaf.xp.name == "mlx"]:
            try:
                lazy[0].xp.eval([leaf.array for leaf in lazy])
            except ValueError as error:
                raise (Misuse(_COMPILED) if "compile" in str(error) else error) from None

    def signature(self) -> tuple[tuple[str, str, tuple[int, ...]], ...]:
        return tuple([(leaf.path, leaf.dtype, leaf.shape) for leaf in self.all])

    def rebuild(self, results: dict[str, Array]) -> Any:
        """The caller's pytree, with these arrays by path."""
        restored = {}
        for leaf in self.all:
            x = leaf.restore(results[leaf.path])
            if axes := self._axes.get(leaf.path):
                x = leaf.xp.transpose(x, np.argsort(axes).tolist())
            restored[leaf.path] = x
        return (
            x
            if len(restored) == 1 and leaf.given is self._value
            else pytree.rebuild(self._value, restored)
        )

    def _transpose(self, axes_by_path: dict[str, tuple[int, ...]]) -> None:
        for leaf in self.all:
            if axes := axes_by_path.get(leaf.path):
                self._axes[leaf.path] = axes
                leaf.array = leaf.xp.transpose(leaf.array, axes)
                leaf.shape = tuple(leaf.array.shape)


def is_constant(x: Any) -> bool:
    """Whether JSON can carry it unchanged."""
    return isinstance(x, int | float | str | None) and not isinstance(x, np.generic)


def _leaf(path: str, given: Any, as_floats: bool) -> Leaf:
    xp = arrays_of(given)
    array = np.asarray(given) if xp is NUMPY else given
    if (dtype := xp.dtype(array)) not in ITEM_BYTES:
        found = f"an array of {dtype}" if hasattr(given, "shape") else f"a {type(given).__name__}"
        raise Misuse(f"Collectives carry arrays and numbers, but {path or 'this'} is {found}.")
    if as_floats and dtype not in FLOATS:
        array = xp.astype(array, dtype := "float64" if xp is NUMPY else "float32")
    return Leaf(path, given, xp, array, dtype, tuple(array.shape))


@dataclass(slots=True)
class Bucket:
    """Leaves of one dtype, which travel as one flat buffer."""

    dtype: str
    leaves: list[Leaf]

    @property
    def size(self) -> int:
        return sum([leaf.size for leaf in self.leaves])

    @property
    def is_fused(self) -> bool:
        return len(self.leaves) > 1

    def host(self) -> Host:
        """A copy if fused, and otherwise memory that must not be changed."""
        hosts = [leaf.host() for leaf in self.leaves]
        return np.concatenate(hosts) if self.is_fused else hosts[0]

    def on(self, xp: Arrays) -> Array:
        """A flat array of that backend, which a change does not carry back to the leaves."""
        flats = (x.array.reshape(-1) if x.is_on(xp) else xp.adopt(x.host()) for x in self.leaves)
        return xp.concat(list(flats))

    def cut(self, flat: Array) -> dict[str, Array]:
        if not self.is_fused:
            return {self.leaves[0].path: flat.reshape(self.leaves[0].shape)}
        pieces, start = {}, 0
        for leaf in self.leaves:
            pieces[leaf.path] = flat[start : (start := start + leaf.size)].reshape(leaf.shape)
        return pieces


def into_buckets(leaves: Iterable[Leaf], sizes: Sequence[int] | None = None) -> list[Bucket]:
    """The same on every rank, given the same dtypes and `sizes` (by default the leaves' own)."""
    buckets: list[Bucket] = []
    filling: dict[str, tuple[Bucket, int]] = {}
    for i, leaf in enumerate(leaves):
        size_bytes = (sizes[i] if sizes else leaf.size) * ITEM_BYTES[leaf.dtype]
        bucket, held = filling.get(leaf.dtype, (None, 0))
        if size_bytes >= FUSE_BELOW_BYTES:
            buckets.append(Bucket(leaf.dtype, [leaf]))
            continue
        if bucket is None or held + size_bytes > BUCKET_BYTES:
            buckets.append(bucket := Bucket(leaf.dtype, []))
            held = 0
        bucket.leaves.append(leaf)
        filling[leaf.dtype] = bucket, held + size_bytes
    return buckets


def raw(flat: Host) -> memoryview:
    return flat.view(np.uint8).data
