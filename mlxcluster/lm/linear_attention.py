"""Putting our delta rule in place of a library's, while a stage runs and at no other time.

The libraries call theirs as a global of each model's file. That name is rebound for the whole
process, so any other user of the library, and the probe, still get the library's own through it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from mlxcluster.lm.delta_rule import DeltaRule

_current: ContextVar[DeltaRule | None] = ContextVar("delta_rule", default=None)


@dataclass
class _Hook:
    theirs: Callable[..., Any]
    ours: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rule = _current.get()
        result = rule and self.ours(rule, *args, **kwargs)
        return result or self.theirs(*args, **kwargs)


def replace(modules: Iterable[Any], name: str, ours: Callable[..., Any]) -> bool:
    """In the files that define these modules. Gives whether any has that function.

    `ours` gets a `DeltaRule` and then the library's arguments. It returns None to decline a call.
    """
    files = {kind.__module__ for module in modules for kind in type(module).__mro__}
    users = [names for file in files if name in (names := vars(sys.modules[file]))]
    for names in users:
        if not isinstance(names[name], _Hook):
            names[name] = _Hook(names[name], ours)
    return bool(users)


@contextlib.contextmanager
def using(rule: DeltaRule | None) -> Iterator[None]:
    token = _current.set(rule)
    try:
        yield
    finally:
        _current.reset(token)
