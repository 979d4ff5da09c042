"""Forward and backward passes on their way round a ring of stages.

A micro-batch is one pass, and so is the prefix that some of them share. The first rank keeps
several under way, so that all stages work at once. No order is fixed in advance, since passes
differ in length and ranks in speed: a rank takes whatever has come, and prefers what lets others go
on or frees memory. Once the pipeline is full, that is one forward, one backward (1F1B; Narayanan et
al., 2021). Backward passes still reach a stage in one order, so its sums are the same in every run.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from mlxcluster.arrays import Array, Backend
from mlxcluster.inference.ring import Ring, Way
from mlxcluster.lm.datum import PrefixGroup, Rows
from mlxcluster.lm.stage import Past, Stage


class Pass(NamedTuple):
    id: int
    rows: list[list[int]]
    is_prefix: bool = False
    continues: bool = False  # Whether the rows follow the latest prefix.


class MicroBatch(NamedTuple):
    rows: Rows
    forward: list[Pass]  # The first of a group brings its prefix along.
    backward: list[int]  # By id. The last of a group takes its prefix back.


class Forward(Protocol):
    xp: Backend

    def forward(self, step: Pass, x_nd: Array | None) -> Array:
        """This stage's output, from the last one's."""


class Differentiable(Forward, Protocol):
    def top(self, rows: Rows, hidden_nd: Array) -> Array:
        """The loss's gradient with respect to the last block's output."""

    def backward(self, id: int, cotangent_nd: Array | None) -> Array | None:
        """The gradient for this stage's input, unless nothing before it trains."""


class NoGradient:
    """A stage's forward passes, within `xp.inference`."""

    def __init__(self, stage: Stage) -> None:
        self.xp = stage.xp
        self._stage, self._prefix = stage, Past()

    def forward(self, step: Pass, x_nd: Array | None) -> Array:
        if x_nd is not None and not self._stage.blocks:
            return x_nd
        past = self._prefix if step.continues else Past()
        hidden_nd, present = self._stage.forward(step.rows, x_nd, past)
        if step.is_prefix:
            self._prefix = present
        return hidden_nd


def outputs(
    ring: Ring, stage: Forward, groups: Iterable[PrefixGroup]
) -> Iterator[tuple[Rows, Array]]:
    """On the first rank: the last block's output for each micro-batch."""
    under_way: deque[Rows] = deque()
    for batch in _micro_batches(groups):
        for step in batch.forward:
            _forward(ring, stage, step, None)
        under_way.append(batch.rows)
        if len(under_way) == ring.size:
            yield under_way.popleft(), ring.receive(stage.xp, Way.FORWARD).array
    for rows in under_way:
        yield rows, ring.receive(stage.xp, Way.FORWARD).array
    ring.pass_on(None)


def backpropagate(
    ring: Ring, stage: Differentiable, groups: Iterable[PrefixGroup], in_flight: int
) -> None:
    """On the first rank: with at most `in_flight` micro-batches' activations on any stage."""
    going: deque[MicroBatch] = deque()
    returning: deque[MicroBatch] = deque()

    def handle_next() -> None:
        way, note, array = ring.receive(stage.xp, Way.FORWARD, Way.BACKWARD)
        if way is Way.FORWARD:
            returning.append(batch := going.popleft())
            ring.send(Way.BACKWARD, batch.backward[0], stage.top(batch.rows, array))
            for prefix in batch.backward[1:]:
                ring.send(Way.BACKWARD, prefix)
        else:
            stage.backward(note, array)
            if note == returning[0].backward[-1]:
                returning.popleft()

    for batch in _micro_batches(groups):
        while len(going) + len(returning) == in_flight:
            handle_next()
        going.append(batch)
        for step in batch.forward:
            while ring.has_arrived(Way.FORWARD):  # The last stage waits for its gradient.
                handle_next()
            _forward(ring, stage, step, None)
    while going or returning:
        handle_next()
    ring.pass_on(None)


def relay_outputs(ring: Ring, stage: Forward) -> None:
    """What the other ranks do during `outputs`."""
    while (arrival := ring.receive(stage.xp, Way.FORWARD)).note:
        _forward(ring, stage, Pass(*arrival.note), arrival.array)
    ring.pass_on(None)


def relay_gradients(ring: Ring, stage: Differentiable, in_flight: int) -> None:
    """What the other ranks do during `backpropagate`."""
    held, most = set[int](), held_at(ring.place, in_flight)
    while True:
        ways = [Way.BACKWARD, Way.FORWARD] if len(held) < most else [Way.BACKWARD]
        way, note, array = ring.receive(stage.xp, *ways)
        if note is None:
            return ring.pass_on(None)
        if way is Way.BACKWARD:
            held.discard(note)
            ring.send(way, note, stage.backward(note, array))
            continue
        _forward(ring, stage, step := Pass(*note), array)
        if not step.is_prefix:
            held.add(step.id)


def held_at(place: int, in_flight: int) -> int:
    """The most micro-batches whose activations a stage holds. A later one's come back sooner."""
    return max(1, in_flight - place)


def _forward(ring: Ring, stage: Forward, step: Pass, x_nd: Array | None) -> None:
    hidden_nd = stage.forward(step, x_nd)
    if not ring.is_last:
        ring.send(Way.FORWARD, step, hidden_nd)
    elif not step.is_prefix:  # A prefix predicts nothing.
        ring.send(Way.FORWARD, step.id, hidden_nd)


def _micro_batches(groups: Iterable[PrefixGroup]) -> Iterator[MicroBatch]:
    ids = itertools.count()
    for prefix, all_rows in groups:
        shared = [Pass(next(ids), [prefix], is_prefix=True)] if prefix else []
        for rows in all_rows:
            own = Pass(next(ids), rows.inputs, continues=bool(prefix))
            before = shared if rows is all_rows[0] else []
            after = shared if rows is all_rows[-1] else []
            yield MicroBatch(rows, [*before, own], [step.id for step in (own, *after)])
