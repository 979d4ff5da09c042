"""Elastic data parallelism: an asynchronous parameter server (Dean et al., 2012).

Every rank asks the server for a step, computes that whole batch's gradient at the newest weights,
and sends it back, to be applied as it arrives. A gradient of staleness s is scaled by 1 / (1 + s).
Past the staleness bound it is dropped, and its batch goes to the next rank that asks.

The server runs on rank 0, in threads and on NumPy, so that rank 0 can compute like the others.
Ranks synchronize only when a round ends. To avoid stragglers there, a rank gets no step if the
others would finish the round sooner without it. An update sends one gradient and one set of
weights.
"""

import math
import threading
import time
from collections import deque
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from mlxcluster.algorithms.algorithm import LONGEST_ROUND, Setup, not_finite
from mlxcluster.algorithms.dp import DataParallel
from mlxcluster.algorithms.objective import Feed, Sums, Update
from mlxcluster.algorithms.syncps import SERVER, ParameterServer
from mlxcluster.arrays import NUMPY, pytree
from mlxcluster.collectives import Group, messages
from mlxcluster.collectives.worker import Thread
from mlxcluster.optim import State

BOUND_PER_RANK = 4
# The time estimate of a rank that was idle for a round shrinks by this, so that it is tried again.
BENEFIT_OF_DOUBT = 0.9

WorkItem = dict[str, Any]  # A step and its weights. Empty once the round is over.


class AsyncParameterServer(ParameterServer):
    def __init__(self, setup: Setup, group: Group) -> None:
        super().__init__(setup, group)
        self._seconds = [0.0] * group.size  # Each rank's round trip. 0 until it is measured.
        self._threads = [Thread("server") for _ in range(1, group.size) if group.rank == SERVER]

    def round(self, first: int, pause: int) -> range:
        return range(first, min(first + LONGEST_ROUND * self.group.size, pause + 1))

    def advance(self, state: State, steps: range, feed: Feed) -> tuple[State, list[Update]]:
        group, updates = self.group, list[Update]()
        if group.rank == SERVER:
            state, updates = self._serve(state, steps, feed)
        else:
            while item := group.recv(SERVER, tag="work"):
                group.send(self._work(item, feed), SERVER, tag="gradient")
        told, count = group.gather_json([[asdict(u) for u in updates], state.updates])[SERVER]
        state = replace(state, updates=count, buffers=group.broadcast(state.buffers))
        return self.publish(state), [Update(**update) for update in told]

    def close(self) -> None:
        for thread in self._threads:
            thread.stop(1.0)

    def _work(self, item: WorkItem, feed: Feed) -> list[Any]:
        step, weights = item["step"], item["weights"]
        share = self.share_of(range(self.setup.examples), feed, step, weights)
        sums = self.gradient_sums(weights, share)
        feed.progress(step, {k: x / (sums.weight or 1) for k, x in sums.scalars.items()})
        return [sums.grads, sums.scalars, float(sums.weight), dict(sums.shifts)]

    def _serve(self, state: State, steps: range, feed: Feed) -> tuple[State, list[Update]]:
        group, xp = self.group, self.xp
        server = _Server(self.setup, group, _moved(state, xp.to_host), steps, feed, self._seconds)

        def attend(rank: int) -> None:
            with server:
                while item := server.item_for(rank):
                    group.send(item, rank, tag="work")
                    message = group.recv_message(rank, group._topic("gradient"), None)
                    server.take(rank, messages.read(message, lambda _, x: x, group.name(rank)))
                group.send({}, rank, tag="work")

        attending = [t.submit(partial(attend, rank)) for rank, t in enumerate(self._threads, 1)]
        with server:
            while item := server.item_for(SERVER):
                weights = {name: xp.asarray(x) for name, x in item["weights"].items()}
                grads, scalars, weight, shifts = self._work(item | {"weights": weights}, feed)
                grads, shifts = pytree.map_leaves(xp.to_host, (grads, shifts))
                server.take(SERVER, [grads, scalars, weight, shifts])
        for handle in attending:
            handle.wait()
        return _moved(server.state, xp.asarray), server.finish()


class _Server:
    """One round's queue of steps, and the state. An error in a `with` block stops all threads."""

    def __init__(
        self,
        setup: Setup,
        group: Group,
        state: State,
        steps: range,
        feed: Feed,
        seconds: list[float],
    ) -> None:
        self.state = state
        self._setup, self._group, self._steps, self._feed = setup, group, steps, feed
        self._seconds = seconds
        self._alone = DataParallel(replace(setup, xp=NUMPY), Group())
        bound = setup.settings.staleness_bound
        self._bound = BOUND_PER_RANK * group.size if bound is None else bound
        self._todo, self._done = deque(steps), list[Update]()
        self._in_flight: dict[
            int, tuple[int, int, float]
        ] = {}  # By rank: its step, the version of its weights and when it began.
        self._idle, self._dropped = set(range(group.size)), 0
        self._changed = threading.Condition()
        self._error: BaseException | None = None

    def item_for(self, rank: int) -> WorkItem:
        with self._changed:
            while not (self._error or (self._todo and self._is_worth_it(rank))):
                if len(self._done) == len(self._steps):
                    return {}
                self._changed.wait(0.2)  # With a timeout, or Windows would not deliver Ctrl-C.
            if self._error:
                raise self._error
            step, state = self._todo.popleft(), self.state
            self._in_flight[rank] = step, state.updates, time.perf_counter()
            self._idle.discard(rank)
        weights = {name: NUMPY.astype(x, self._setup.dtype) for name, x in state.params.items()}
        return {"step": step, "weights": weights | state.buffers}

    def take(self, rank: int, answer: list[Any]) -> None:
        sums, arrived = Sums(*answer), time.perf_counter()
        with self._changed:
            step, version, began = self._in_flight.pop(rank)
            self._seconds[rank] = arrived - began
            if (staleness := self.state.updates - version) > self._bound:
                self._todo.appendleft(step)
                self._dropped += 1
            else:
                self._apply(rank, sums, staleness)
            self._changed.notify_all()

    def finish(self) -> list[Update]:
        for rank in self._idle:
            self._seconds[rank] *= BENEFIT_OF_DOUBT
        return self._done

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

    def _apply(self, rank: int, sums: Sums, staleness: int) -> None:
        lr = self._feed.lr(self._steps[len(self._done)])
        self.state, update = self._alone.update(
            self.state, sums.grads, sums, lr, trust=1 / (1 + staleness)
        )
        if not math.isfinite(update.metrics["grad_norm"]):
            update = replace(update, skipped=not_finite([self._group.name(rank)]))
        facts = {"staleness": staleness, "dropped": self._dropped, "worker": rank}
        self._done.append(replace(update, metrics=update.metrics | facts))
        self._dropped = 0

    def _is_worth_it(self, rank: int) -> bool:
        others = [s for other, s in enumerate(self._seconds) if other != rank and s]
        if not others:
            return True
        without_it = len(self._todo) / sum(1 / s for s in others) + min(others)
        return self._seconds[rank] <= without_it


def _moved(state: State, move: Any) -> State:
    params, moments, buffers = pytree.map_leaves(move, (state.params, state.moments, state.buffers))
    return State(params, moments, state.updates, buffers)
