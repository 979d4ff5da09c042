"""Changing what an MLX module does, in place, so that its path and its weights' names stay.

Python looks `__call__` up on the class, so each of these gives the module a subclass.
"""

import functools
from collections.abc import Callable
from typing import Any


def mix_in(module: Any, mixin: type) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _subclass(mixin, module.__class__)


def wrap(module: Any, call: Callable[..., Any]) -> None:
    """`call` gets the module's own `__call__` first."""
    kind = type(module)

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return call(kind.__call__.__get__(self), *args, **kwargs)

    module.__class__ = type(kind.__name__, (kind,), {"__call__": wrapper})


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})
