"""Breaking off long work that has become pointless, as a step has once one of its ranks is lost.

The work calls `check()` wherever it can safely stop. An exception thrown in from another thread
would be quicker, and could leave a model or a user's reward half changed.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_check: ContextVar[Callable[[], None]] = ContextVar("check", default=lambda: None)


def check() -> None:
    _check.get()()


@contextlib.contextmanager
def by(raises_if_pointless: Callable[[], None]) -> Iterator[None]:
    token = _check.set(raises_if_pointless)
    try:
        yield
    finally:
        _check.reset(token)
