"""Data parallelism: every rank holds the whole model and applies the same update.

Sends 2(n-1)/n of the gradient's bytes per rank and update. Faster ranks take more of each batch.

With a staleness bound K, a thread exchanges and applies the gradients while the rank goes on, so
a rank can be K steps ahead of the slowest. Unlike in stale synchronous parallelism (Ho et al.,
2013), a gradient is always taken at the weights of K updates ago, even when newer ones are in.
That keeps a run repeatable.
"""

from collections import deque
from dataclasses import replace
from functools import partial

from mlxcluster.algorithms.algorithm import LONGEST_ROUND, Algorithm, Setup, Share
from mlxcluster.algorithms.objective import Feed, Launching, Sums, Update
from mlxcluster.arrays import Params
from mlxcluster.collectives import Group, Handle
from mlxcluster.collectives.worker import Thread
from mlxcluster.optim import State


class DataParallel(Algorithm):
    replicated = True

    def __init__(self, setup: Setup, group: Group) -> None:
        super().__init__(setup, group)
        self._bound = setup.settings.staleness_bound or 0
        self._thread: Thread | None = None

    def step(self, state: State, share: Share, lr: float) -> tuple[State, Update]:
        objective, weights = self.setup.objective, self.weights(state)
        if self.is_alone_on_gpu and len(share.batches) == 1 and isinstance(objective, Launching):
            exchange = partial(self.exchange, state, lr=lr)
            return objective.while_launched(weights, share.batches[0], exchange)
        return self.exchange(state, self.gradient_sums(weights, share), lr)

    def exchange(self, state: State, mine: Sums, lr: float) -> tuple[State, Update]:
        grads = self.group.all_reduce(mine.grads) if self.group.size > 1 else mine.grads
        return self.update(state, grads, mine, lr)

    def round(self, first: int, pause: int) -> range:
        length = max(LONGEST_ROUND, 4 * self._bound) if self._bound else 1
        return range(first, min(first + length, pause + 1))

    def advance(self, state: State, steps: range, feed: Feed) -> tuple[State, list[Update]]:
        if not self._bound:
            return super().advance(state, steps, feed)
        thread = self._thread = self._thread or Thread("exchange")
        weights, updates, under_way = self.weights(state), list[Update](), deque[Handle]()
        self.xp.eval(weights, state.moments)  # Lazy arrays belong to the thread that made them.

        def exchange(mine: Sums, lr: float, staleness: int) -> tuple[Params, Update]:
            nonlocal state
            state, update = self.exchange(state, mine, lr)
            metrics = update.metrics | {"staleness": staleness}
            return self.weights(state), replace(update, metrics=metrics)

        def await_oldest() -> Params:
            weights, update = under_way.popleft().wait()
            feed.progress(steps[len(updates)], update.metrics)
            updates.append(update)
            self.rebalance(update.example_seconds)
            return weights

        for step in steps:
            if len(under_way) > self._bound:
                weights = await_oldest()
            mine = self.gradient_sums(weights, self.share_of(self.mine(), feed, step, weights))
            self.xp.eval(mine.grads, dict(mine.shifts))
            under_way.append(thread.submit(partial(exchange, mine, feed.lr(step), len(under_way))))
            del mine
        while under_way:
            await_oldest()
        return state, updates

    def close(self) -> None:
        if self._thread:
            self._thread.stop(1.0)
