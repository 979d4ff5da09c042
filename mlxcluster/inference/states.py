"""The libraries' cache objects as pytrees, so that rows of any of them can be copied and joined.

A state is whatever a library keeps between calls: keys and values, a convolution's window, a
recurrent matrix. Its arrays of two or more axes have a row for each sequence.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from mlxcluster.arrays import Array, Arrays, indices

State: TypeAlias = Any


def map_arrays(f: Callable[..., Array], *states: State) -> State:
    """A copy of the first state, with `f` of the states' corresponding arrays."""
    first = states[0]
    if _is_array(first):
        return f(*states) if len(first.shape) > 1 else copy.deepcopy(first)
    if isinstance(first, dict):
        return {key: map_arrays(f, *(state[key] for state in states)) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(map_arrays(f, *items) for items in zip(*states, strict=True))
    if _is_cache(first):
        result = copy.copy(first)
        result.__dict__ = map_arrays(f, *map(vars, states))
        return result
    return first


def arrays_in(state: State) -> list[Array]:
    return [leaf for leaf in _leaves(state) if _is_array(leaf) and len(leaf.shape) > 1]


def with_arrays(state: State, arrays: Sequence[Array]) -> State:
    """The inverse of `arrays_in`."""
    remaining = iter(arrays)
    return map_arrays(lambda _: next(remaining), state)


def layout(state: State) -> str:
    """States can be joined if this is equal: all but their arrays' values and rows."""
    return repr([tuple(leaf.shape[1:]) if _is_array(leaf) else leaf for leaf in _leaves(state)])


def select(xp: Arrays, state: State, rows: Sequence[int]) -> State:
    which = indices(xp, rows)
    return map_arrays(lambda x: xp.take(x, which), state)


def merge(xp: Arrays, states: Sequence[State]) -> State:
    return map_arrays(lambda *rows: xp.concat(rows), *states)


def with_stand_ins(layers: Sequence[Any]) -> list[Any]:
    """A library sizes its masks by the first cache of each kind, which may be another stage's and
    so empty here. Such a cache is replaced with one of ours of its kind."""

    def kind(layer: Any) -> tuple[Any, ...]:
        return type(layer), *(getattr(layer, size, None) for size in ("max_size", "sliding_window"))

    ours = {id(layer): layer for layer in layers if arrays_in(layer)}
    by_kind = {kind(layer): layer for layer in ours.values()}
    return [layer if id(layer) in ours else by_kind.get(kind(layer), layer) for layer in layers]


def _leaves(state: State) -> Iterator[Any]:
    if _is_cache(state):
        state = vars(state)
    if isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _leaves(item)
    else:
        yield state


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _is_cache(x: Any) -> bool:
    is_config = type(x).__name__.endswith("Config")
    return hasattr(x, "__dict__") and not (_is_array(x) or callable(x) or is_config)
