"""Pytrees: dicts, lists and tuples of arrays, to any depth, matched by dotted path."""

from collections.abc import Callable, Mapping
from typing import Any

from mlxcluster.errors import Misuse

_CONTAINERS = (dict, list, tuple, Mapping)


def flatten(tree: Any) -> dict[str, Any]:
    """The leaves by sorted path, so that insertion order does not matter."""
    if not isinstance(tree, _CONTAINERS):
        return {"": tree}
    leaves: dict[str, Any] = {}

    def collect(path: str, leaf: Any) -> None:
        if path in leaves:
            raise Misuse(f"Two leaves have the path {path!r}. Rename one.")
        leaves[path] = leaf

    _map(tree, collect, ())
    return dict(sorted(leaves.items()))


def rebuild(like: Any, leaves: Mapping[str, Any]) -> Any:
    """A pytree with the structure of `like` and these leaves."""
    return _map(like, lambda path, _: leaves[path], ())


def map_leaves(f: Callable[[Any], Any], tree: Any) -> Any:
    return _map(tree, lambda _, leaf: f(leaf), ())


def _map(tree: Any, f: Callable[[str, Any], Any], path: tuple[str, ...]) -> Any:
    if isinstance(tree, Mapping):
        return {key: _map(value, f, (*path, str(key))) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = (_map(value, f, (*path, str(i))) for i, value in enumerate(tree))
        return getattr(tree, "_make", type(tree))(items)  # Named tuples have _make.
    return f(".".join(path), tree)
