"""Which replica works on which request, and what becomes of a request when the fleet changes.

Everything here runs on the event loop. Each request's tokens are kept, so one whose replica
outlives a change goes on from where it was, on whichever replica is then the least busy.

A reply keeps the version of its adapter that it began with. A long one is asked for in legs, each
of which goes on from the last one's KV cache, so that it never reserves room for more than a leg.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from mlxcluster.errors import PeerLost
from mlxcluster.inference.prefix_cache import common_prefix
from mlxcluster.inference.requests import Request, Token
from mlxcluster.serve.adapters import Adapters, Version
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.plan import Plan
from mlxcluster.serve.replica import Order

REMEMBERED_PROMPTS = 32
LEG_TOKENS = 1024
# It takes this many clients, each at its limit, to keep another out.
FULL_QUEUES = 8


@dataclass(eq=False)
class _Replica:
    ranks: list[int]
    tell: Callable[[Order], None]
    requests: int = 0
    # Each with its scope.
    prompts: deque[tuple[str, list[int]]] = field(
        default_factory=lambda: deque(maxlen=REMEMBERED_PROMPTS)
    )


@dataclass(eq=False)
class InFlight:
    """A request, and who waits for it."""

    request: Request
    listen: Callable[[Token | Refusal], None]
    model: str = ""
    version: Version | None = None  # Of that model's adapter, once a replica has the request.
    written: list[int] = field(default_factory=list)
    replica: _Replica | None = None
    since: float = field(default_factory=time.monotonic)


class Dispatcher:
    def __init__(self, max_batch: int, max_queue: int) -> None:
        self.plan: Plan | None = None  # None while the ranks regroup and load. Requests then wait.
        self.dtype = ""
        self.tokens_written = 0
        self.first_token_s: float | None = None  # How long the latest request waited for it.
        self._max_batch, self._max_queue = max_batch, max_queue
        self._replicas: list[_Replica] = []
        self._in_flight: dict[int, InFlight] = {}
        self._ids = itertools.count()
        self._closed: str | None = None
        self.versions: dict[str, Version] = {}  # The newest, by the model's name.
        self._held: set[int] = set()  # The versions that the replicas have.

    @property
    def retired_versions(self) -> int:
        return len(self._held) - len(self.versions)

    @property
    def running(self) -> int:
        return sum(min(replica.requests, self._max_batch) for replica in self._replicas)

    @property
    def queued(self) -> int:
        return len(self._in_flight) - self.running

    @property
    def client_limit(self) -> int:
        """How many requests one client may have, running or waiting."""
        return self._max_batch * max(1, len(self._replicas)) + self._max_queue

    def requests_on(self, rank: int) -> int:
        return sum(replica.requests for replica in self._replicas if rank in replica.ranks)

    def submit(self, batch: Sequence[InFlight]) -> None:
        """All of them, or none. They are one client's."""
        if self._closed:
            raise Refusal(503, self._closed, code="server_stopping")
        client, limit = batch[0].request.client, self.client_limit
        own = sum(in_flight.request.client == client for in_flight in self._in_flight.values())
        if own + len(batch) > limit:
            message = f"A client may have {limit} requests running and waiting. Try again soon."
            raise Refusal(429, message, code="queue_full")
        if len(self._in_flight) + len(batch) > FULL_QUEUES * limit:
            raise Refusal(429, "The server is full. Try again soon.", code="queue_full")
        for in_flight in batch:
            self._send(in_flight)

    def cancel(self, in_flight: InFlight) -> None:
        if self._in_flight.get(in_flight.request.id) is in_flight:
            self._end(in_flight)
            if in_flight.replica:
                in_flight.replica.tell(in_flight.request.id)
            self._drop_retired()

    def hear(self, tokens: Sequence[Token]) -> None:
        for token in tokens:
            in_flight = self._in_flight.get(token.request)
            if in_flight and token.error:
                self._end(in_flight)
                message = f"The reply cannot be held to its grammar: {token.error}."
                in_flight.listen(Refusal(400, message, code="grammar_failed"))
            elif in_flight:
                self._hear(in_flight, token)
        self._drop_retired()

    def publish(self, model: str, version: Version) -> None:
        self.versions[model] = version
        self._tell_adapters()

    def attach(self, plan: Plan, dtype: str, tell: Sequence[Callable[[Order], None]]) -> None:
        self.plan, self.dtype = plan, dtype
        self._replicas = [_Replica(*pair) for pair in zip(plan.replicas, tell, strict=True)]
        self._held = set()
        self._tell_adapters()
        self._send_again()

    def detach(self, lost: PeerLost | None) -> None:
        message = f"A node was lost while it worked on this request: {lost}. Send it again."
        for in_flight in list(self._in_flight.values()):
            if lost and in_flight.replica and lost.rank in in_flight.replica.ranks:
                self._end(in_flight)
                in_flight.listen(Refusal(503, message, code="node_lost"))
        self.plan, self._replicas = None, []
        self._send_again()

    def close(self, reason: str) -> None:
        self._closed = reason
        for in_flight in list(self._in_flight.values()):
            self._end(in_flight)
            in_flight.listen(Refusal(503, reason, code="server_stopping"))

    def _hear(self, in_flight: InFlight, token: Token) -> None:
        self.tokens_written += 1
        if not in_flight.written:
            self.first_token_s = time.monotonic() - in_flight.since
        in_flight.written.append(token.token)
        goes_on = token.finish == "length" and len(in_flight.written) < in_flight.request.max_tokens
        if token.finish and not goes_on:
            self._end(in_flight)
        in_flight.listen(token._replace(finish=None) if goes_on else token)
        if goes_on and token.request in self._in_flight:  # A stop string may have ended it.
            self._end(in_flight)
            self._send(in_flight, in_flight.replica)

    def _tell_adapters(self) -> None:
        in_use = (each.version for each in self._in_flight.values() if each.version)
        wanted = {version.id: version for version in (*self.versions.values(), *in_use)}
        if wanted.keys() != self._held:
            order: Adapters = {
                id_: None if id_ in self._held else version.pairs for id_, version in wanted.items()
            }
            for replica in self._replicas:
                replica.tell(order)
            self._held = set(wanted)

    def _drop_retired(self) -> None:
        if self.retired_versions:
            self._tell_adapters()

    def _send(self, in_flight: InFlight, replica: _Replica | None = None) -> None:
        """Under a new id each time, so that what an earlier engine still says is passed over."""
        request = in_flight.request
        tokens = request.tokens[: request.prompt_tokens] + in_flight.written
        in_flight.request = request = request._replace(id=next(self._ids), tokens=tokens)
        self._in_flight[request.id] = in_flight
        in_flight.replica = replica = replica or self._least_busy(request.scope, tokens)
        if not (replica and self.plan):
            return
        replica.requests += 1
        leg = min(request.max_tokens, len(in_flight.written) + LEG_TOKENS)
        # It came before the cache's size was settled, or a node has been lost since.
        if request.prompt_tokens + leg > self.plan.cache_tokens:
            self._end(in_flight)
            message = f"The fleet's memory now allows a context of {self.plan.cache_tokens} tokens."
            return in_flight.listen(Refusal(400, message, code="context_length_exceeded"))
        in_flight.version = version = in_flight.version or self.versions.get(in_flight.model)
        replica.prompts.append((request.scope, tokens))
        replica.tell(request._replace(max_tokens=leg, adapter=version.id if version else 0))

    def _send_again(self) -> None:
        batch, self._in_flight = self._in_flight, {}
        for in_flight in batch.values():
            self._send(in_flight)

    def _least_busy(self, scope: str, prompt: list[int]) -> _Replica | None:
        """Among equals, the one most likely to have this conversation in its cache."""

        def known(replica: _Replica) -> int:
            own = (earlier for its, earlier in replica.prompts if its == scope)
            return max((common_prefix(prompt, earlier) for earlier in own), default=0)

        fewest = min((replica.requests for replica in self._replicas), default=0)
        equals = [replica for replica in self._replicas if replica.requests == fewest]
        return max(equals, key=known) if equals[1:] else next(iter(equals), None)

    def _end(self, in_flight: InFlight) -> None:
        del self._in_flight[in_flight.request.id]
        if in_flight.replica:
            in_flight.replica.requests -= 1
