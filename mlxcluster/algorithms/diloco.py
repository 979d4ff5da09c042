"""DiLoCo (Douillard et al., 2023): many local steps, then one exchange.

Each rank trains its own copy on its share of the batches. The mean change of the weights is the
pseudo-gradient of an outer step of SGD with Nesterov momentum, from the round's first weights. That
sends as much in a round as `dp` does in a step, and less with compression, where a rank adds the
residual to its next message (error feedback, Karimireddy et al., 2019).

The outer step runs on NumPy, whose elementwise results are the same on every machine, so the copies
never drift. Unlike in the paper, ranks are weighted by how much they trained on.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlxcluster.algorithms.algorithm import NO_TOKEN, Algorithm, Setup, Share, not_finite
from mlxcluster.algorithms.compression import codec_for
from mlxcluster.algorithms.dp import DataParallel
from mlxcluster.algorithms.objective import Feed, Update, added
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.algorithms.shares import STEPS_JUDGED
from mlxcluster.arrays import Host, Params
from mlxcluster.collectives import Group
from mlxcluster.optim import State

log = logging.getLogger(__name__)

OUTER = "outer_velocity"
Hosts = dict[str, Host]


class _LocalStep(NamedTuple):
    """One rank's report of a local step."""

    weight: float
    metrics: dict[str, float]
    example_s: float


class OuterStep:
    """The outer optimizer and its all-reduce. `mlxcluster.DiLoCo` uses it too."""

    def __init__(self, settings: ParallelSettings, group: Group) -> None:
        self._settings, self._group = settings, group
        self._codec = codec_for(settings.compress, settings.topk_fraction)
        self._unsent: Hosts = {}

    def __call__(
        self, start: Hosts, reached: Hosts, velocity: Hosts, weight: float
    ) -> tuple[Hosts, Hosts]:
        """The next weights and velocity, the same on every rank."""
        moved = self._mean({name: x - reached[name] for name, x in start.items()}, weight)
        lr, momentum = self._settings.outer_lr, self._settings.outer_momentum
        velocity = {name: momentum * velocity[name] + moved[name] for name in start}
        weights = {n: x - lr * (moved[n] + momentum * velocity[n]) for n, x in start.items()}
        return weights, velocity

    def _mean(self, moved: Hosts, weight: float) -> Hosts:
        group, codec = self._group, self._codec
        if not codec or group.size == 1:
            return group.average_gradients(moved, weight=weight)
        weights, mean = group.gather_json(weight), {}
        message = {}
        for name, x in moved.items():
            corrected = np.reshape(x, -1) + self._unsent.get(name, np.float32(0))
            message[name] = codec.encode(corrected)
            self._unsent[name] = corrected - codec.decode(message[name], x.size)
        messages = group.all_to_all([message] * group.size)
        for name, x in moved.items():
            total = np.zeros(x.size, np.float32)
            for theirs, their_weight in zip(messages, weights, strict=True):
                if their_weight:
                    total += codec.decode(theirs[name], x.size) * (their_weight / sum(weights))
            mean[name] = total.reshape(x.shape)
        return mean


class DiLoCo(Algorithm):
    """Each rank has its own inner moments. After a resume or a lost rank, all take rank 0's."""

    replicated = True

    def __init__(self, setup: Setup, group: Group) -> None:
        super().__init__(setup, group)
        self._alone = DataParallel(setup, Group())
        self._outer_step = OuterStep(setup.settings, group)
        self._weight = 0.0

    def fresh(self, params: Params) -> State:
        state = super().fresh(params)
        state.moments[OUTER] = self.filled({}, list(params))
        return state

    def replicated_parameters(self) -> list[str]:
        return []

    def round(self, first: int, pause: int) -> range:
        return range(first, first + self.settings.local_steps)

    def step(self, state: State, share: Share, lr: float) -> tuple[State, Update]:
        mine = self.gradient_sums(self.weights(state), share)
        state, update = self._alone.exchange(state, mine, lr)
        self._weight = 0.0 if update.skipped else float(mine.weight)
        return state, update

    def advance(self, state: State, steps: range, feed: Feed) -> tuple[State, list[Update]]:
        local, history = state, []
        for step in steps:
            local, update = self.step(local, self.share(feed, step, local), feed.lr(step))
            feed.progress(step, update.metrics)
            history.append(_LocalStep(self._weight, update.metrics, sum(update.example_seconds)))
        state = self._synchronize(state, local, sum(report.weight for report in history))

        histories = (
            [_LocalStep(*report) for report in theirs] for theirs in self.group.gather_json(history)
        )
        by_step = list(zip(*histories, strict=True))
        for reports in by_step[-STEPS_JUDGED:]:
            self.rebalance([report.example_s for report in reports])
        *earlier, last = map(self._together, by_step)
        return state, [*earlier, replace(last, layer_norms=update.layer_norms)]

    def _synchronize(self, start: State, local: State, weight: float) -> State:
        xp = self.xp
        before = (start.params, local.params, start.moments[OUTER])
        left, reached, velocity = ({n: xp.to_host(x) for n, x in t.items()} for t in before)
        after = self._outer_step(left, reached, velocity, weight)
        params, velocity = ({n: xp.asarray(np.asarray(x)) for n, x in t.items()} for t in after)
        shifts = {name: x - start.buffers[name] for name, x in local.buffers.items()}
        buffers = added(start.buffers, self.group.average_gradients(shifts, weight=weight))
        xp.eval(buffers)
        return State(params, local.moments | {OUTER: velocity}, local.updates, buffers)

    def _together(self, reports: Sequence[_LocalStep]) -> Update:
        """One step's metrics, as the weighted mean over the ranks that took it."""
        total = sum(report.weight for report in reports)
        parts = [{k: x * w / total for k, x in metrics.items()} for w, metrics, _ in reports if w]
        broken = [r for r, e in enumerate(reports) if not math.isfinite(e.metrics["grad_norm"])]
        reason = not_finite(map(self.group.name, broken)) if broken else NO_TOKEN
        if not parts:
            return Update(reports[0].metrics, skipped=reason)
        if broken:
            log.warning(f"A local step was skipped, because {reason}.")
        return Update(added(*parts))
