"""Finding, among another rank's addresses, the one that really connects and is fastest.

Names are never trusted: a hostname may resolve to 127.0.1.1, and every Docker host owns
172.17.0.1. An address counts once the right rank has answered on it. Speeds are measured,
because interfaces misreport theirs.
"""

import contextlib
import ipaddress
import queue
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from mlxcluster.transport.frames import FrameError, Refusal
from mlxcluster.transport.handshake import Caller, Identity, handshake
from mlxcluster.transport.interfaces import Interface, needs_scope, with_scopes
from mlxcluster.transport.link import Link
from mlxcluster.transport.tcp import call

LOOPBACK = "127.0.0.1"
CONNECT_S = 3.0
HANDSHAKE_S = 20.0
# Once one route works, how much longer the others get to show that they do too.
GRACE_S = 0.3
PROBE_BYTES = (1 << 16, 1 << 18, 1 << 20, 1 << 22)
# A burst that takes this long says more about the link than about latency and scheduling.
TELLING_S = 0.02


class Route(NamedTuple):
    host: str
    port: int
    # The address to call from, where the system could not tell which interface leads there.
    source: str | None = None


def dial(me: Identity, rank: int, channel: str, route: Route) -> Caller:
    sock = call(route.host, route.port, CONNECT_S, route.source)
    caller = handshake(sock, me, channel, HANDSHAKE_S)
    if caller.rank != rank:
        caller.link.close()
        raise FrameError(f"answered as rank {caller.rank}")
    return caller


def candidates(
    mine: Sequence[Interface], theirs: Sequence[str], port: int, *, same_name: bool
) -> list[list[Route]]:
    """Routes to try, in tiers: this machine, networks that both are on, through routers, and
    last the IPv6 link-local addresses, of which most lead nowhere or to a radio."""
    beside, routed, scoped = list[Route](), list[Route](), list[Route]()
    for address in (a for a in theirs if a not in [face.address for face in mine]):
        near = [face.address for face in mine if face.is_beside(address)]
        if needs_scope(address):
            scoped += [Route(host, port) for host in with_scopes(address, mine)]
        elif ipaddress.ip_address(address).is_link_local:  # As on every Thunderbolt port at once.
            beside += [Route(address, port, source) for source in near]
        else:
            (beside if near else routed).append(Route(address, port))
    here = [Route(LOOPBACK, port)]
    return [here, beside, routed, scoped] if same_name else [beside, routed, here, scoped]


def probe(
    me: Identity, rank: int, routes: Sequence[Route], grace_s: float = GRACE_S
) -> dict[Route, Link]:
    """An open link on each route that works. Raises a Refusal if that is all that came back."""
    answers: queue.SimpleQueue[tuple[Route, Link | Exception]] = queue.SimpleQueue()
    over = threading.Event()

    def attempt(route: Route) -> None:
        try:
            link = dial(me, rank, "probe", route).link
        except (OSError, UnicodeError, FrameError) as error:
            answers.put((route, error))
        else:
            link.close() if over.is_set() else answers.put((route, link))

    for route in routes:
        threading.Thread(target=attempt, args=(route,), daemon=True).start()
    links, refusal, left = {}, None, len(routes)
    deadline = time.monotonic() + CONNECT_S + HANDSHAKE_S
    while left and time.monotonic() < deadline:
        with contextlib.suppress(queue.Empty):
            route, answer = answers.get(timeout=0.05)
            left -= 1
            if isinstance(answer, Link):
                links[route], deadline = answer, min(deadline, time.monotonic() + grace_s)
            elif isinstance(answer, Refusal):
                refusal = answer
    over.set()
    if refusal and not links:
        raise refusal
    return {route: links[route] for route in routes if route in links}


def measure(link: Link) -> float:
    """Bytes a second, roughly, from bursts that grow until one takes long enough to tell."""

    def seconds_for(burst: bytes) -> float:
        began = time.perf_counter()
        link.send(burst, HANDSHAKE_S)
        link.receive(0, HANDSHAKE_S)
        return time.perf_counter() - began

    try:
        for size in PROBE_BYTES:
            if (seconds := min(seconds_for(bytes(size)) for _ in range(2))) > TELLING_S:
                break
    except (OSError, FrameError):
        return 0.0
    return size / seconds


def answer_probe(link: Link) -> None:
    with contextlib.closing(link), contextlib.suppress(OSError, FrameError):
        while True:
            link.receive(max(PROBE_BYTES), HANDSHAKE_S)
            link.send(b"", HANDSHAKE_S)
