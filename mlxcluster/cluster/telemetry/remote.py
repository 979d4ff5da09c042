"""Watching or stopping a run from a paired machine that takes no part in it."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence

from mlxcluster.cluster.discovery.mdns import Browser, Endpoint, parse_endpoint
from mlxcluster.cluster.launch import node_agent
from mlxcluster.cluster.telemetry import registry
from mlxcluster.cluster.telemetry.registry import ACTIVE, MAX_SNAPSHOT_BYTES, Snapshot
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import Link

LISTEN_S, SILENCE_S = 1.5, 10.0
# How long to look for another of the run's nodes, after losing the one that was watched.
SEARCH_S = 20.0


def reach(asked: str, code: str | None) -> "RemoteRun | None":
    """None if no run of that name or id is announced."""
    if endpoint := parse_endpoint(asked):
        return RemoteRun(lambda: [endpoint], code)
    with contextlib.ExitStack() as unless_found:
        browser = unless_found.enter_context(contextlib.closing(Browser()))
        time.sleep(LISTEN_S)
        found = [c for c in browser.clusters() if asked.lower() in (c.name.lower(), c.run)]
        if len(found) > 1:
            options = ", ".join(f"{cluster.run} (on {cluster.host})" for cluster in found)
            raise InputError(f"Several runs are named {asked}. Pass the id of one: {options}.")
        if not found:
            return None
        remote = RemoteRun(lambda: browser.endpoints(found[0]), code)
        remote.on_close.push(unless_found.pop_all())
    return remote


class RemoteRun:
    def __init__(self, endpoints: Callable[[], Sequence[Endpoint]], code: str | None) -> None:
        """`endpoints` returns those of the run's current nodes. Raises ClusterError."""
        self._endpoints, self._purpose, self._closed = endpoints, "watch", False
        self._last: Snapshot | None = None
        self._heard, self.on_close = threading.Event(), contextlib.ExitStack()
        self._link = node_agent.pair(endpoints(), code).link
        threading.Thread(target=self._follow, name="remote", daemon=True).start()

    def snapshot(self) -> Snapshot | None:
        self._heard.wait(SILENCE_S)
        return self._last

    def stop(self) -> None:
        self._purpose = "stop"

    def close(self) -> None:
        self._closed = True
        self._link.close()
        self.on_close.close()

    def _follow(self) -> None:
        heard_at = time.monotonic()
        while not self._closed and time.monotonic() < heard_at + SEARCH_S:
            with contextlib.suppress(OSError, FrameError), contextlib.closing(self._link):
                self._link.send_object({"for": (purpose := self._purpose)}, SILENCE_S)
                while purpose == self._purpose:
                    if now := self._receive(self._link):
                        self._last, heard_at = now, time.monotonic()
                        self._heard.set()
                        if now["state"] not in ACTIVE:
                            return
            try:
                self._link = node_agent.pair(self._endpoints(), None).link
            except ClusterError:
                time.sleep(0.5)
        self._last = self._last and registry.as_ended(self._last)
        self._heard.set()

    def _receive(self, link: Link) -> Snapshot | None:
        return registry.checked(link.receive_object(MAX_SNAPSHOT_BYTES, SILENCE_S).get("snapshot"))
