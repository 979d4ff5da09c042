"""What the algorithms have in common, and all that the training loop sees of them.

An algorithm is built for a group, and built again when the group changes. It says which ranks hold
each tensor (`placement`), takes its part of a state (`start`), and trains that for a round of steps
(`advance`). A round ends where the ranks synchronize: after each step, unless it is asynchronous.

Ranks exchange sums rather than means, so batches of any size, or none, weigh what they should.
"""

import abc
import functools
import math
import re
import statistics
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from mlxcluster.algorithms.layout import Layout
from mlxcluster.algorithms.objective import NO_SUMS, Feed, Objective, Sums, Update, added
from mlxcluster.algorithms.placement import TensorPlacement, gather, scatter
from mlxcluster.algorithms.segment_runner import SegmentRunner
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.algorithms.shares import Shares, cut
from mlxcluster.arrays import NUMPY, Array, Arrays, Host, Params, arrays_of
from mlxcluster.arrays.flat import Flat
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError
from mlxcluster.models.segments import Context, Fetch, Tensor
from mlxcluster.optim import State, clip_scale, global_norm, make_optimizer, squared_norms

# In steps. It bounds the work that an asynchronous algorithm loses with a rank.
LONGEST_ROUND = 50
NO_TOKEN = "it has no token to train on"


@dataclass(frozen=True, kw_only=True)
class Setup:
    layout: Layout
    objective: Objective[Any]
    tensors: Mapping[str, Tensor]
    xp: Arrays
    examples: int  # In a step, over all ranks together.
    dtype: str = "float32"
    updates_per_step: int = 1
    joint: bool = False  # Whether the feed divides a step among the ranks itself.
    # Of a split language model: the rank of each trainable tensor that is not on all.
    owners: Mapping[str, int] = field(default_factory=dict)

    @property
    def settings(self) -> ParallelSettings:
        return self.layout.settings

    def names(self, role: str) -> list[str]:
        """Sorted, since the frameworks list a model's tensors in different orders."""
        return sorted(name for name, tensor in self.tensors.items() if tensor.role == role)


class Source(NamedTuple):
    """A whole training state, read a tensor at a time: initial weights, a checkpoint or memory."""

    tensor: Fetch
    moments: Mapping[str, Fetch]  # By kind. A missing kind starts at zero.
    updates: int


class Share(NamedTuple):
    """A rank's micro-batches of a step. All ranks have equally many, with None for an empty one."""

    batches: list[Any]
    examples: int
    seconds: float  # The time that it took to build them.


class Algorithm(abc.ABC):
    # Whether each rank holds the whole state, so that any survivor can continue.
    replicated = False

    def __init__(self, setup: Setup, group: Group) -> None:
        self.setup, self.group, self.xp, self.settings = setup, group, setup.xp, setup.settings
        self.optimizer = make_optimizer(setup.settings, setup.xp)
        self.is_alone_on_gpu = group.size == 1 and not setup.xp.as_cpu
        self.micro_batches = setup.settings.micro_batches(group.size)
        # Batch norm has nothing to normalize in a micro-batch of one.
        least = 2 * self.micro_batches if setup.names("buffer") else 1
        self.shares = Shares(setup.examples, group.size, least=least)

    # The state.

    def placement(self, name: str) -> TensorPlacement:
        """Which ranks hold a trainable tensor and its moments. Buffers are always replicated."""
        return "replicated"

    def start(self, source: Source | None, root: int = 0) -> State:
        """Scatter a state, and return this rank's part. Only `root` needs the source."""

        def take(names: Sequence[str], fetch: Fetch) -> Params:
            parts = {}
            for name in names:
                read, shape = functools.partial(fetch, name), self.setup.tensors[name].shape
                part = scatter(self.group, self._placement(name), shape, read, root)
                if part is not None:
                    parts[name] = self.xp.asarray(part)
            return parts

        offer = [list(source.moments), source.updates] if source else None
        kinds, updates = self.group.gather_json(offer)[root]
        source = source or Source(_elsewhere, dict.fromkeys(kinds, _elsewhere), updates)
        trainable = self.setup.names("trainable")
        state = self.fresh(take(trainable, source.tensor))
        for kind in (kind for kind in kinds if kind in state.moments):
            state.moments[kind] = take(trainable, source.moments[kind])
        buffers = take(self.setup.names("buffer"), source.tensor)
        return self.publish(replace(state, updates=updates, buffers=buffers))

    def fresh(self, params: Params) -> State:
        return self.optimizer.init(params)

    def publish(self, state: State) -> State:
        """Send updated weights to the ranks that compute with them (`State.copies`)."""
        return state

    def source(self, state: State) -> Source:
        """This rank's state as a `Source`. The rank must hold all of it."""

        def read(kind: str | None, name: str) -> Host:
            return self.xp.to_host(_held(state, kind)[name]).reshape(self.setup.tensors[name].shape)

        return _source(state, read)

    def gather_state(self, state: State, use: Callable[[Source], None] | None) -> None:
        """Gather tensors to rank 0 as its callback `use` reads them. Other ranks pass None."""
        group = self.group

        def bring(kind: str | None, name: str) -> Any:
            shape, mine = self.setup.tensors[name].shape, _held(state, kind).get(name)
            return gather(group, self._placement(name), shape, mine)

        def ask(kind: str | None, name: str) -> Host:
            group.gather_json([kind, name])
            return bring(kind, name)

        if self.holds_all(0):
            if use:
                use(self.source(state))
        elif use:
            use(_source(state, ask))
            group.gather_json(None)
        else:
            while request := group.gather_json(None)[0]:
                bring(*request)

    def replicated_parameters(self) -> list[str]:
        """The tensors that every rank updates identically, up to rounding."""
        return [
            name for name in self.setup.names("trainable") if self.placement(name) == "replicated"
        ]

    def holds_all(self, rank: int) -> bool:
        """Whether that rank holds the whole state, and so can save it or restore the others."""
        found = {self.placement(name) for name in self.setup.names("trainable")}
        return self.group.size == 1 or found <= {"replicated", rank}

    def weights(self, state: State) -> Params:
        """The tensors that this rank's forward pass uses."""
        return state.params | state.copies | state.buffers

    # Training.

    def round(self, first: int, pause: int) -> range:
        """The steps up to the next synchronization. The loop asks for one after step `pause`."""
        return range(first, first + 1)

    def advance(self, state: State, steps: range, feed: Feed) -> tuple[State, list[Update]]:
        """Train for these steps. Returns the new state, and an update for each step."""
        updates = []
        for step in steps:
            share, repeats = self.share(feed, step, state), []
            for _ in range(self.setup.updates_per_step):
                state, update = self.step(state, share, feed.lr(step))
                repeats.append(update)
            updates.append(_as_one(repeats))
            self.rebalance(updates[-1].example_seconds)
        return state, updates

    @abc.abstractmethod
    def step(self, state: State, share: Share, lr: float) -> tuple[State, Update]: ...

    def close(self) -> None:  # noqa: B027  (most have nothing to close)
        """Release threads, when the group has ended or the run is over."""

    def mine(self) -> range:
        """This rank's examples of a step."""
        return self.shares.of(self.group.rank)

    def share(self, feed: Feed, step: int, state: State) -> Share:
        if self.setup.joint:
            whole = range(self.setup.examples)
            return Share([feed.batch(step, whole, self.weights(state), self.group)], 0, 0.0)
        return self.share_of(self.mine(), feed, step, self.weights(state))

    def share_of(self, examples: range, feed: Feed, step: int, weights: Params) -> Share:
        began, parts = time.perf_counter(), cut(examples, self.micro_batches)
        batches = [feed.batch(step, part, weights) if part else None for part in parts]
        return Share(batches, len(examples), time.perf_counter() - began)

    def rebalance(self, example_seconds: Sequence[float]) -> None:
        if self.settings.balance:
            self.shares.observe(example_seconds)

    def gradient_sums(self, weights: Params, share: Share) -> Sums:
        """This rank's gradient sums for the whole model, with no communication."""
        began, sums = time.perf_counter(), NO_SUMS
        for batch in (batch for batch in share.batches if batch is not None):
            sums = sums.plus(self.setup.objective.gradient_sums(weights, batch))
            self.xp.eval(sums.grads)
        seconds = share.seconds + time.perf_counter() - began
        if not isinstance(sums.grads, Flat):  # That has all of them.
            sums = sums._replace(grads=self.filled(sums.grads, self.setup.names("trainable")))
        return sums._replace(example_s=seconds / share.examples if share.examples else 0.0)

    def filled(self, found: Mapping[str, Any], names: Sequence[str]) -> Params:
        """The named tensors, with zeros for those that no batch reached."""
        shapes = self.setup.tensors
        return {n: found[n] if n in found else self.xp.zeros(shapes[n].shape) for n in names}

    def update(
        self, state: State, grads: Params, mine: Sums, lr: float, trust: float = 1.0
    ) -> tuple[State, Update]:
        """Divide, clip and apply. `grads` are the totals over all ranks, for `state.params`.

        Clipping and skipping are decided from numbers that all ranks share, so all decide alike.
        """
        xp, group, max_norm = self.xp, self.group, self.settings.max_grad_norm
        grads = grads if xp.as_cpu else cast(Params, Flat.of(xp, grads))
        layers, squares_l = squared_norms(xp, grads, self._layer_to_count)
        applied = None
        if self.is_alone_on_gpu and mine.weight:
            # Its own norm is the total, so the update is made at once, and dropped if it is bad.
            clipped = clip_scale(xp.sqrt(xp.sum(squares_l)) / mine.weight, max_norm)
            applied = self.optimizer.apply(state, grads, lr, trust / mine.weight * clipped)
        squares_l, scalars = self._read(squares_l, mine.scalars, applied and vars(applied))
        mine, terms = mine._replace(scalars=scalars), zip(layers, squares_l.tolist(), strict=True)
        by_layer = added(*({layer: x} for layer, x in terms if layer is not None))

        report = mine.scalars, float(mine.weight), by_layer, mine.example_s
        by_rank, weights, parts, example_seconds = zip(*group.gather_json(report), strict=True)
        scalars, squares = added(*by_rank), added(*parts)
        if (weight := sum(weights)) == 0:
            nothing = dict.fromkeys(["loss", *scalars, "grad_norm"], 0.0)
            return state, Update(nothing, skipped=NO_TOKEN)

        norm = math.sqrt(sum(squares.values())) / weight
        metrics = {name: total / weight for name, total in scalars.items()} | {"grad_norm": norm}
        if not math.isfinite(norm):
            return state, Update(metrics, not_finite(self._culprits(mine)))

        scale = trust * clip_scale(norm, max_norm) / weight
        state = applied or self.optimizer.apply(state, grads, lr, scale)
        if state.buffers:
            shifts = group.all_reduce(self.filled(mine.shifts, list(state.buffers)))
            buffers = {name: x + shifts[name] / weight for name, x in state.buffers.items()}
            state = replace(state, buffers=buffers)
        self.xp.eval(state.params, state.moments, state.buffers)
        norms = {layer: math.sqrt(square) / weight for layer, square in squares.items()}
        return state, Update(metrics, None, norms, list(example_seconds))

    # Validation, for a model that is a chain of segments.

    @property
    def runner(self) -> SegmentRunner:
        if not isinstance(self.setup.objective, SegmentRunner):
            raise InputError(self.settings.cannot_split)
        return self.setup.objective

    def evaluate(
        self, state: State, examples: int, batch: Callable[[range], Context]
    ) -> dict[str, float]:
        """The validation means of the model's sums, in batches of the training size."""
        totals: dict[str, float] = {}
        weight, mine = 0.0, self.mine()
        for start in range(0, examples, self.setup.examples):
            parts = cut(range(start, examples)[mine.start : mine.stop], self.micro_batches)
            sums = self.score(state, [batch(part) if part else None for part in parts])
            totals, weight = added(totals, sums.scalars), weight + sums.weight
        by_rank, weights = zip(*self.group.gather_json([totals, weight]), strict=True)
        return {k: x / (sum(weights) or 1) for k, x in added(*by_rank).items()}

    def score(self, state: State, contexts: Sequence[Context | None]) -> Sums:
        runner, sums = self.runner, NO_SUMS
        for context in filter(None, contexts):
            _, scalars = runner.forward(runner.model.segments, self.weights(state), context, None)
            sums = sums.plus(Sums({}, scalars, runner.weight(context)))
        return sums

    def _placement(self, name: str) -> TensorPlacement:
        return "replicated" if self.setup.tensors[name].role == "buffer" else self.placement(name)

    def _layer_to_count(self, name: str) -> str | None:
        """Its layer, or None if another rank adds that replicated layer to the gradient's norm."""
        layer, group = layer_of(name), self.group
        if group.size == 1 or self.placement(name) != "replicated":
            return layer
        return layer if zlib.crc32(layer.encode()) % group.size == group.rank else None

    def _read(self, squares: Array, scalars: Mapping[str, Any], *also: Any) -> tuple[Host, Params]:
        """Copy these to the host, with one device sync that also evaluates `also`."""
        xp, names = self.xp, [name for name, x in scalars.items() if arrays_of(x) is not NUMPY]
        numbers = xp.concat([squares, *(scalars[name].reshape(1) for name in names)])
        xp.eval(numbers, also)
        found, values = np.split(xp.to_host(numbers), [len(squares)])
        return found, {**scalars, **dict(zip(names, values.tolist(), strict=True))}

    def _culprits(self, mine: Sums) -> list[str]:
        numbers = [global_norm(self.xp, mine.grads), *mine.scalars.values()]
        found = self.group.gather_json(not all(map(math.isfinite, numbers)))
        return [self.group.name(rank) for rank, overflowed in enumerate(found) if overflowed]


def not_finite(culprits: Iterable[str]) -> str:
    return f"the gradient of {' and '.join(culprits) or 'all ranks together'} is not finite"


@functools.cache
def layer_of(name: str) -> str:
    """The numbered block that a tensor belongs to, or else its module."""
    block = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return block[0] if block else name.rpartition(".")[0] or name


def _as_one(updates: Sequence[Update]) -> Update:
    metrics = {k: statistics.fmean(u.metrics[k] for u in updates) for k in updates[0].metrics}
    skipped = next((update.skipped for update in updates if update.skipped), None)
    return replace(updates[-1], metrics=metrics, skipped=skipped)


def _held(state: State, kind: str | None) -> Params:
    return state.moments[kind] if kind else state.params | state.buffers


def _source(state: State, read: Callable[[str | None, str], Host]) -> Source:
    moments = {kind: functools.partial(read, kind) for kind in state.moments}
    return Source(functools.partial(read, None), moments, state.updates)


def _elsewhere(name: str) -> Host:
    raise AssertionError(f"{name} is the root's to read")
