"""The rendezvous: every rank dials rank 0, which relays values among them."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

from mlxcluster import __version__, cancel
from mlxcluster.cluster.keys import HOW_TO_SHARE
from mlxcluster.errors import ClusterError, Mismatch, PeerLost
from mlxcluster.transport.frames import FrameError, Refusal
from mlxcluster.transport.handshake import Caller, WrongSecret
from mlxcluster.transport.listener import RankListener
from mlxcluster.transport.routes import Route, dial, probe

log = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 1 << 28
# If our key was only just made, a caller with another key is almost surely a rank, so fail soon.
NEW_KEY_PATIENCE_S = 10.0


class Rendezvous:
    def __init__(self, listener: RankListener, timeout_s: float) -> None:
        self.route_to_leader: Route | None = None
        self._listener = listener
        self._me = listener.me
        self._timeout_s = timeout_s
        self._callers: dict[int, Caller] = {}
        self._extra: list[Caller] = []

    def host(self, *, key_is_new: bool) -> None:
        """As rank 0, wait for all the others."""
        began = time.monotonic()
        deadline, warned = began + self._timeout_s, False
        while missing := [r for r in range(1, self._me.size) if r not in self._callers]:
            cancel.check()
            if self._listener.refused and not warned:
                log.warning(f"Turned away {self._listener.refused}, which holds another secret.")
                warned = True
                if key_is_new:
                    deadline = min(deadline, time.monotonic() + NEW_KEY_PATIENCE_S)
            if time.monotonic() > deadline:
                raise PeerLost(missing[0], self._who_is_missing(missing, deadline - began))
            if caller := self._listener.admit("meet", 0.1):
                self._register(caller)

    def attend(self, routes: Callable[[], Sequence[Route]]) -> None:
        """As any other rank, dial rank 0 until it answers. `routes` is empty while unknown."""
        me, deadline = self._me, time.monotonic() + self._timeout_s
        pause_s, tried = 0.01, routes()
        while time.monotonic() < deadline:
            cancel.check()
            try:
                for route, link in probe(me, 0, tried := routes(), grace_s=0).items():
                    link.close()
                    self.route_to_leader = route
                if self.route_to_leader:
                    self._callers[0] = dial(me, 0, "meet", self.route_to_leader)
                    about = {"size": me.size, "version": __version__}
                    self._callers[0].link.send_object(about, self._timeout_s)
                    return
            except Refusal as error:
                advice = f" {HOW_TO_SHARE}" if isinstance(error, WrongSecret) else ""
                raise Mismatch(f"rank 0 ({tried[0].host}) {error}.{advice}") from None
            except (OSError, FrameError):
                self.route_to_leader = None
            time.sleep(pause_s := min(2 * pause_s, 0.25))
        where = f" at {', '.join(dict.fromkeys(f'{r.host}:{r.port}' for r in tried))}" * bool(tried)
        raise PeerLost(
            0,
            f"rank {me.rank} could not reach rank 0{where} within {self._timeout_s:g} s. "
            "Check that it runs, that MASTER_ADDR names its machine, and that no firewall is "
            "in the way.",
        )

    def share(self, value: Any) -> list[Any]:
        """Every rank's JSON value, by rank."""
        if self._me.rank > 0:
            self._send(self._callers[0], {"value": value})
            return self._receive(self._callers[0])
        values = [value, *(self._receive(self._callers[rank]) for rank in range(1, self._me.size))]
        for caller in self._callers.values():
            self._send(caller, {"value": values})
        return values

    def close(self, error: BaseException | None) -> None:
        for caller in (*self._callers.values(), *self._extra):
            if isinstance(error, ClusterError):
                blamed = error.rank if isinstance(error, PeerLost) else None
                self._send(caller, {"error": str(error), "rank": blamed})
            caller.link.close()

    def _register(self, caller: Caller) -> None:
        self._extra.append(caller)  # So that it is sent the error, if it is refused.
        about, who = self._read(caller), f"rank {caller.rank} ({caller.host})"
        for fact, mine in (("version", __version__), ("size", self._me.size)):
            if about.get(fact) != mine:
                what = "WORLD_SIZE" if fact == "size" else "mlxcluster's version"
                raise Mismatch(
                    f"Ranks differ in {what}: rank 0 has {mine}, and {who} has {about.get(fact)}."
                )
        if caller.rank in self._callers or caller.rank == 0:
            raise Mismatch(f"Two processes claim to be {who}. Give each its own RANK.")
        self._callers[caller.rank] = self._extra.pop()

    def _who_is_missing(self, missing: Sequence[int], waited_s: float) -> str:
        who = f"rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing))}"
        if refused := self._listener.refused:
            return f"{who} did not join, and {refused} holds another secret. {HOW_TO_SHARE}"
        return (
            f"{who} did not connect to port {self._listener.port} of rank 0 within {waited_s:g} s "
            "(--startup-timeout)."
        )

    def _send(self, caller: Caller, message: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # The reader detects a lost rank.
            caller.link.send_object(message, self._timeout_s)

    def _receive(self, caller: Caller) -> Any:
        if "error" not in (message := self._read(caller)):
            return message["value"]
        blamed, text = message["rank"], message["error"]
        raise Mismatch(text) if blamed is None else PeerLost(blamed, text)

    def _read(self, caller: Caller) -> dict[str, Any]:
        try:  # Rank 0 times out first, and reports who was missing.
            patience_s = self._timeout_s + (5 if caller.rank == 0 else 0)
            return caller.link.receive_object(MAX_MESSAGE_BYTES, patience_s)
        except (OSError, FrameError) as error:
            message = f"rank {caller.rank} ({caller.host}) went away while the ranks met: {error}"
            raise PeerLost(caller.rank, message) from None
