"""Nests: dicts, lists and tuples of arrays, to any depth, matched by dotted path."""

from collections.abc import Callable, Mapping
from typing import Any

from mlxcluster.errors import Misuse

_NESTS = (dict, list, tuple, Mapping)


def flatten(nest: Any) -> dict[str, Any]:
    """The leaves by sorted path, so that insertion order does not matter."""
    if not isinstance(nest, _NESTS):
        return {"": nest}
    leaves: dict[str, Any] = {}

    def collect(path: str, leaf: Any) -> None:
        if path in leaves:
            raise Misuse(f"Two leaves have the path {path!r}. Rename one.")
        leaves[path] = leaf

    _map(nest, collect, ())
    return dict(sorted(leaves.items()))


def rebuild(like: Any, leaves: Mapping[str, Any]) -> Any:
    """A nest with the structure of `like` and these leaves."""
    return _map(like, lambda path, _: leaves[path], ())


def _map(nest: Any, f: Callable[[str, Any], Any], path: tuple[str, ...]) -> Any:
    if isinstance(nest, Mapping):
        return {key: _map(value, f, (*path, str(key))) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        items = (_map(value, f, (*path, str(i))) for i, value in enumerate(nest))
        return getattr(nest, "_make", type(nest))(items)  # Named tuples have _make.
    return f(".".join(path), nest)
