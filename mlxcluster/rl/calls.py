"""Calls of a user's tools and environments, which run beside decoding and may never return.

Python cannot stop a thread. So one that is late is abandoned, and all are daemons, which do not
keep the process from ending.
"""

import asyncio
import concurrent.futures as futures
import functools
import inspect
import queue
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from mlxcluster import cancel
from mlxcluster.cluster.launch import interrupts

POLL_S = 0.05
# An event loop that does nothing for so long is held by a coroutine that blocks.
BLOCKED_S = 1.0


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class TimedOut(Exception):
    pass


class Call:
    def __init__(
        self, future: "futures.Future[Outcome]", timeout_s: float, abandon: Callable[[], None]
    ) -> None:
        self.future, self._abandon = future, abandon
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s

    @property
    def is_over(self) -> bool:
        return self.future.done() or time.monotonic() > self._deadline

    def outcome(self) -> Outcome:
        """Waits until it `is_over`."""
        while not self.is_over:
            cancel.check()
            futures.wait([self.future], POLL_S)
        if self.future.done():
            return self.future.result()
        self.future.cancel()
        self._abandon()
        interrupts.has_abandoned_work.set()
        return Outcome(error=TimedOut(f"Timed out after {self._timeout_s:g} seconds."))


class CallThread:
    """One thread for all of an environment's calls, since some objects work only on their first.

    Coroutines run on the process's one event loop instead.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._under_way: list[futures.Future[Outcome]] = []
        self._was_late = False
        self._start()

    @property
    def is_free(self) -> bool:
        """Whether nothing that it was given can still be running."""
        return not self._was_late and all(future.done() for future in self._under_way)

    def call(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Call:
        work = functools.partial(function, **arguments)
        if inspect.iscoroutinefunction(function):
            future = asyncio.run_coroutine_threadsafe(_awaited(work), _event_loop())
            abandon = self._abandon_coroutine
        else:
            future, abandon = futures.Future(), self._abandon_thread
            self._queue.put((future, work))
        self._under_way = [*(x for x in self._under_way if not x.done()), future]
        return Call(future, self._timeout_s, abandon)

    def _start(self) -> None:
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[self._queue], name="tools", daemon=True).start()
        self._stop = weakref.finalize(self, self._queue.put, None)

    def _abandon_thread(self) -> None:
        self._was_late = True
        self._stop()
        self._start()

    def _abandon_coroutine(self) -> None:
        self._was_late = True
        probe = asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _event_loop())
        if futures.wait([probe], BLOCKED_S).not_done:
            _event_loop.cache_clear()


def result_of(awaitable: Awaitable[Any]) -> Any:
    """On the tools' event loop, since clients and locks that they share are bound to one."""
    future = asyncio.run_coroutine_threadsafe(_awaited(lambda: awaitable), _event_loop())
    value, error = future.result()
    if error:
        raise error
    return value


def _serve(calls: "queue.SimpleQueue[Any]") -> None:
    for future, work in iter(calls.get, None):
        if future.set_running_or_notify_cancel():
            future.set_result(_attempt(work))
        del future, work  # They would keep the environment alive.


def _attempt(work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(work())
    except BaseException as error:  # Code that a model wrote may call exit().
        return Outcome(error=error)


async def _awaited(work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(await work())
    except BaseException as error:
        return Outcome(error=error)


class _DaemonExecutor(futures.ThreadPoolExecutor):
    """For `asyncio.to_thread`. The usual pool has few threads, and Python joins them at exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "futures.Future[Any]":
        future: futures.Future[Any] = futures.Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            value, error = _attempt(functools.partial(fn, *args, **kwargs))
            if error:
                future.set_exception(error)
            else:
                future.set_result(value)

        threading.Thread(target=run, name="tools", daemon=True).start()
        return future


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    threading.Thread(target=loop.run_forever, name="async tools", daemon=True).start()
    return loop
