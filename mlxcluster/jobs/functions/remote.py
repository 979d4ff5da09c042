"""The decorator. Workers import this again with each function, so it stays light."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Generic, ParamSpec, TypeVar, overload

from mlxcluster.errors import InputError, Misuse
from mlxcluster.jobs.environment import entries_of

P = ParamSpec("P")
T = TypeVar("T")


class Remote(Generic[P, T]):
    """A function that workers can run. A plain call stays in this process."""

    def __init__(self, function: Callable[P, T], options: dict[str, Any]) -> None:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise Misuse(f"remote takes a function made with def, not a {type(function).__name__}.")
        functools.update_wrapper(self, function)
        if isinstance(env := options.get("env"), Mapping):
            options = options | {"env": entries_of(env)}
        self._function, self.given_options = function, options
        if options:
            self._settings()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._function(*args, **kwargs)

    def options(self, **options: Any) -> "Remote[P, T]":
        """The same function with other needs."""
        return Remote(self._function, self.given_options | options)

    @property
    def public_options(self) -> dict[str, Any]:
        """The options for its source. Workers cache that, so `env` has no values."""
        options: dict[str, Any] = {
            name: str(value) for name, value in self.given_options.items() if value is not None
        }
        if "env" in options:
            options["env"] = [entry.partition("=")[0] for entry in self._settings().env]
        return options

    def submit(self, *args: P.args, **kwargs: P.kwargs) -> "Future[T]":
        """Returns once the queue has accepted the call."""
        return self._send([(args, kwargs)], lambda results: results[0])

    def map(self, *iterables: Iterable[Any], **kwargs: Any) -> list[T]:
        """As `list(map(f, *iterables))`, spread over the workers. `kwargs` go to every call."""
        if not (calls := [(args, kwargs) for args in zip(*iterables, strict=False)]):
            return []
        future = self._send(calls, list)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise

    def _send(self, calls: list[Any], gather: Callable[[list[Any]], Any]) -> "Future[Any]":
        from mlxcluster.jobs.functions.session import send

        return send(self._function, self._settings(), calls, gather)

    def _settings(self) -> Any:
        from mlxcluster.jobs.spec import CallSettings

        try:
            settings = CallSettings.merge(CallSettings.check(self.given_options, "remote()"))
            replace(settings, env=()).spec("")  # Variables are read when it is sent.
        except InputError as error:
            raise Misuse(str(error)) from None
        return settings


@overload
def remote(function: Callable[P, T], /, **options: Any) -> Remote[P, T]: ...
@overload
def remote(**options: Any) -> Callable[[Callable[P, T]], Remote[P, T]]: ...
def remote(function: Any = None, /, **options: Any) -> Any:
    """Let workers run a function, with `.submit(...)` and `.map(...)`.

    The options are `submit`'s flags: cores, memory, accelerator, timeout, retries, target, name
    and env, which may also be a dict.
    """
    if function is None:
        return lambda function: Remote(function, options)
    return Remote(function, options)
