"""Expert parallelism (Lepikhin et al., 2020): each rank holds some of every layer's experts.

Everything else is replicated, and trained as by `dp`. At a mixture, a rank routes its own tokens,
an all-to-all takes them to their experts, and another brings the answers back. The backward pass
makes the same two trips with gradients. Messages are as long as they need to be, so unlike in the
paper there is no capacity, and no token is dropped. An expert that gets no token has a gradient of
zero, as it would in one process.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlxcluster.algorithms.algorithm import Algorithm, Setup, Share
from mlxcluster.algorithms.forecast import expert_ranks, rank_of_expert
from mlxcluster.algorithms.objective import NO_SUMS, Sums, Update, added
from mlxcluster.algorithms.placement import TensorPlacement
from mlxcluster.arrays import Array, Host, Params
from mlxcluster.collectives import Group
from mlxcluster.models.segments import Context, Dispatch, Expert, Mixture, Output, Segment
from mlxcluster.optim import State

# A segment's backward pass: from its output's cotangent to its sums and its input's cotangent.
Backward = Callable[[Array | None], tuple[Sums, Array | None]]


class _Arrivals(NamedTuple):
    rows: Array  # For one expert, from all ranks.
    counts: dict[int, int]  # By sender, in the rows' order.


class ExpertParallel(Algorithm):
    def __init__(self, setup: Setup, group: Group) -> None:
        super().__init__(setup, group)
        self._owners = expert_ranks(self.runner.model, group.size)

    def placement(self, name: str) -> TensorPlacement:
        return self._owners.get(name, "replicated")

    def step(self, state: State, share: Share, lr: float) -> tuple[State, Update]:
        weights, sums = self.weights(state), NO_SUMS
        for context in share.batches:
            dy, (_, tape) = None, self._forward(weights, context, training=True)
            while tape:
                found, dy = tape.pop()(dy)
                sums = sums.plus(found)
                self.xp.eval(sums.grads)
            sums = sums.plus(Sums({}, {}, self.runner.weight(context) if context else 0.0))
        grads = self.filled(sums.grads, list(state.params))
        grads |= self.group.all_reduce({n: g for n, g in grads.items() if n not in self._owners})
        return self.update(state, grads, sums, lr)

    def score(self, state: State, contexts: Sequence[Context | None]) -> Sums:
        sums = NO_SUMS
        for context in contexts:
            scalars, _ = self._forward(self.weights(state), context, training=False)
            sums = sums.plus(Sums({}, scalars, self.runner.weight(context) if context else 0.0))
        return sums

    def _forward(
        self, weights: Params, context: Context | None, *, training: bool
    ) -> tuple[dict[str, float], list[Backward]]:
        """A rank with no batch still serves its experts."""
        x, totals, tape = None, dict[str, float](), []
        for segment in self.runner.model.segments:
            if isinstance(segment, Mixture):
                x, scalars, backward = self._mixture(segment, weights, context, x, training)
            elif context:
                backward = partial(self.runner.backward, [segment], weights, context, x)
                if training and segment is self.runner.model.segments[-1]:
                    scalars = {}  # The backward pass follows at once, and recomputes this.
                else:
                    x, scalars = self.runner.forward([segment], weights, context, x)
            else:
                continue
            totals = added(totals, scalars)
            tape.append(backward)
        return totals, tape

    def _mixture(
        self, layer: Mixture, weights: Params, context: Context | None, x: Any, training: bool
    ) -> tuple[Array | None, dict[str, float], Backward]:
        runner, xp = self.runner, self.runner.xp
        serving = context or Context(xp, None, training)
        rows: list[Host] = []
        if context:
            routing = layer.route(context, runner.tensors(layer.router, weights), x)
            dispatch = Dispatch.of(xp.to_host(routing.choices_nk), len(layer.experts))
            rows = dispatch.split(xp.to_host(dispatch.rows(xp, routing.tokens_nd)))
        arrived = self._to_experts(layer, rows)
        experts = {e: [_as_segment(layer.experts[e])] for e in arrived}
        answers = self._to_senders(
            arrived,
            {e: runner.forward(experts[e], weights, serving, arrived[e].rows)[0] for e in arrived},
        )

        def mix(answers: Array) -> list[Array]:
            return [dispatch.mix(xp, routing.residual, routing.gates_nk, answers)]

        def backward(dy: Array | None) -> tuple[Sums, Array | None]:
            sums, d_rows, d_answers = NO_SUMS, {}, []
            if context:
                d_answers = dispatch.split(xp.to_host(xp.vjp(mix, [answers], [dy])[1][0]))
            for e, (d_out, _) in self._to_experts(layer, d_answers).items():
                found, d_rows[e] = runner.backward(
                    experts[e], weights, serving, arrived[e].rows, d_out
                )
                sums = sums.plus(found)
            d_mine = self._to_senders(arrived, d_rows)
            if not context:
                return sums, None
            router = _router(layer, dispatch, answers, d_mine, dy)
            found, dx = runner.backward([router], weights, context, x, xp.asarray(_ONE))
            return sums.plus(found), dx

        if not context:
            return None, {}, backward
        return mix(answers)[0], {k: float(total) for k, total in routing.sums.items()}, backward

    def _to_experts(self, layer: Mixture, rows: Sequence[Host]) -> dict[int, _Arrivals]:
        """The dispatch all-to-all: from rows by expert to the rows for this rank's experts."""
        outgoing: list[dict[int, Host]] = [{} for _ in range(self.group.size)]
        for e, theirs in enumerate(rows):
            if len(theirs):
                outgoing[rank_of_expert(e, len(layer.experts), self.group.size)][e] = theirs
        incoming, arrived = self.group.all_to_all(outgoing), {}
        for e in sorted({e for message in incoming for e in message}):
            parts = {rank: message[e] for rank, message in enumerate(incoming) if e in message}
            joined = self.xp.asarray(np.concatenate(list(parts.values())))
            arrived[e] = _Arrivals(joined, {rank: len(part) for rank, part in parts.items()})
        return arrived

    def _to_senders(self, arrived: dict[int, _Arrivals], results: dict[int, Array]) -> Array | None:
        """The combine all-to-all: the results for this rank's own rows, sorted by expert."""
        outgoing: list[dict[int, Host]] = [{} for _ in range(self.group.size)]
        for e, (_, counts) in arrived.items():
            parts = np.split(self.xp.to_host(results[e]), np.cumsum(list(counts.values()))[:-1])
            for rank, part in zip(counts, parts, strict=True):
                outgoing[rank][e] = part
        mine = {e: x for message in self.group.all_to_all(outgoing) for e, x in message.items()}
        return self.xp.asarray(np.concatenate([mine[e] for e in sorted(mine)])) if mine else None


_ONE = np.ones((), np.float32)


def _as_segment(expert: Expert) -> Segment:
    return Segment("expert", expert.tensors, lambda *inputs: Output(expert.forward(*inputs)))


def _router(
    layer: Mixture, dispatch: Dispatch, answers: Array, d_rows: Array, dy: Array
) -> Segment:
    """The mixture without its experts, as a scalar whose gradient applies both cotangents."""

    def forward(context: Context, tensors: Params, x: Array | None) -> Output:
        xp, routing = context.xp, layer.route(context, tensors, x)
        mixed = dispatch.mix(xp, routing.residual, routing.gates_nk, answers)
        total = xp.sum(mixed * dy) + xp.sum(dispatch.rows(xp, routing.tokens_nd) * d_rows)
        return Output(xp.astype(total, "float32"), routing.sums)

    return Segment(layer.name, layer.router, forward)
