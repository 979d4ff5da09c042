"""The gradient of a loss over sequences that share a prefix, in as little memory as is asked for.

The prefix has one backward pass, however many micro-batches continue it. Each of those takes the
prefix's KV cache as an input, and the gradients with respect to that cache are accumulated. Then
they are backpropagated through the prefix.

Gradient checkpointing (Chen et al., 2016) does the same between blocks. The forward pass keeps only
what enters each, and the backward pass runs each again. All this is written on `value_and_grad`, so
it is the same on every backend, and lazy MLX too frees one part before it starts another.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from mlxcluster.arrays import Array, Host, Params
from mlxcluster.inference import states
from mlxcluster.lm.datum import Datum, Loss, PrefixGroup, Rows, per_datum
from mlxcluster.lm.head import Head
from mlxcluster.lm.stage import Past, Stage
from mlxcluster.lm.weight_mapping import block_of

_HIDDEN, _LOG_PROBS = "/hidden", "/log_probs"
# From some blocks' output and what they remember: a scalar, and arrays to report.
Top = Callable[[Array, Past], tuple[Array, Params]]


class Gradient(NamedTuple):
    grads: Params
    sums: dict[str, float]  # The loss's.
    log_probs: list[Host]  # Of each datum's trained tokens.


class Backward:
    """Adds up the gradients of prefix groups. `bind` sets any of the model's trainable tensors."""

    def __init__(
        self,
        stage: Stage,
        bind: Callable[[Params], None],
        params: Params,
        loss: Loss,
        temperature: float,
        *,
        recomputes: bool,
    ) -> None:
        self._stage, self._xp, self._bind, self._params = stage, stage.xp, bind, params
        self._ends = {name: x for name, x in params.items() if block_of(name) is None}
        self._loss, self._head = loss, Head(stage, temperature, trains=bool(self._ends))
        lowest = min(block_of(name) or 0 for name in params)
        trained = [unit for unit in stage.units if unit.stop > lowest]
        self._frozen = [range(trained[0].start)] if trained[0].start else []
        self._trained = trained if recomputes else [range(trained[0].start, trained[-1].stop)]
        self._totals: Params = {}
        self._sums: dict[str, float] = {}
        self._log_probs: list[Host] = []

    def result(self, data: Sequence[Datum]) -> Gradient:
        """`data` are those that the groups were made from."""
        totals, zeros = self._totals, self._xp.zeros
        grads = {n: totals[n] if n in totals else zeros(x.shape) for n, x in self._params.items()}
        return Gradient(grads, self._sums, per_datum(self._log_probs, data))

    def add(self, group: PrefixGroup) -> None:
        if len(group.micro_batches) == len(self._trained) == 1:
            return self._add_at_once(group.prefix, group.micro_batches[0])
        units = [*self._frozen, *self._trained]
        pasts = nothing = [Past()] * len(units)
        if group.prefix:
            prefix_inputs, pasts = self._forward([group.prefix], units, nothing)
        for rows in group.micro_batches:
            inputs, _ = self._forward(rows.inputs, units[:-1], pasts)
            self._report(self._backward(rows.inputs, inputs, pasts, partial(self._top, rows)))
        if group.prefix:
            self._backward([group.prefix], prefix_inputs[:-1], nothing, None)

    def _add_at_once(self, prefix: list[int], rows: Rows) -> None:
        """This holds the activations of both, and saves the prefix's second forward pass."""

        def loss(_: Params) -> tuple[Array, Params]:
            past = self._stage.forward([prefix])[1] if prefix else Past()
            return self._top(rows, *self._stage.forward(rows.inputs, None, past))

        self._report(self._pull(loss, self._params, {}))

    def _forward(
        self, rows: list[list[int]], units: Sequence[range], pasts: Sequence[Past]
    ) -> tuple[list[Array | None], list[Past]]:
        """What enters each unit and leaves the last, and what each remembers of a prefix."""
        self._bind(self._params)
        inputs: list[Array | None] = [None]
        presents = []
        for blocks, past in zip(units, pasts, strict=False):
            hidden_nd, present = self._stage.forward(rows, inputs[-1], past, blocks)
            inputs.append(hidden_nd)
            presents.append(Past() if past.length else present)
            self._xp.eval(hidden_nd, states.arrays_in(presents[-1][1:]))
        return inputs, presents

    def _backward(
        self,
        rows: list[list[int]],
        inputs: list[Array | None],
        pasts: Sequence[Past],
        top: Top | None,
    ) -> Params:
        """From the last unit down. With no `top`, the rows are the prefix."""
        reported: Params = {}
        for blocks, x_nd, past in zip(self._trained[::-1], inputs[::-1], pasts[::-1], strict=False):
            is_last = blocks == self._trained[-1]
            tensors = {n: x for n, x in self._params.items() if block_of(n) in blocks}
            if is_last or x_nd is None or self._stage.blocks_read_ends:
                tensors |= self._ends
            given = self._named(blocks, past)
            if x_nd is not None and blocks != self._trained[0]:
                given[_HIDDEN] = x_nd
            end = top if top and is_last else partial(self._cotangents, None if top else blocks)
            reported |= self._pull(
                partial(self._run, rows, x_nd, past, blocks, end), tensors, given
            )
        return reported

    def _run(
        self,
        rows: list[list[int]],
        x_nd: Array | None,
        past: Past,
        blocks: range,
        top: Top,
        given: Params,
    ) -> tuple[Array, Params]:
        arrays = [given.get(f"/{blocks}/{i}", x) for i, x in enumerate(states.arrays_in(past[1:]))]
        past = Past(past.length, *states.with_arrays(past[1:], arrays))
        return top(*self._stage.forward(rows, given.get(_HIDDEN, x_nd), past, blocks))

    def _top(self, rows: Rows, hidden_nd: Array, _: Past) -> tuple[Array, Params]:
        log_probs = self._head.differentiable(hidden_nd, rows)
        sums = self._loss(log_probs, rows.data)
        return sums["loss"], sums | {_LOG_PROBS: log_probs}

    def _cotangents(self, of: range | None, hidden_nd: Array, past: Past) -> tuple[Array, Params]:
        """A scalar whose gradient pulls back what has been accumulated for these outputs."""
        outputs = {_HIDDEN: hidden_nd} | (self._named(of, past) if of else {})
        terms = (x * self._totals.pop(name) for name, x in outputs.items() if name in self._totals)
        return sum(map(self._xp.sum, terms), self._xp.zeros(())), {}

    def _named(self, blocks: range, past: Past) -> Params:
        arrays = enumerate(states.arrays_in(past[1:]))
        return {f"/{blocks}/{i}": x for i, x in arrays if "float" in self._xp.dtype(x)}

    def _pull(
        self, f: Callable[[Params], tuple[Array, Params]], tensors: Params, given: Params
    ) -> Params:
        """Add the gradient of `f(given)` to the totals of `tensors` and `given`."""

        def objective(inputs: Params) -> tuple[Array, Params]:
            self._bind({name: inputs[name] for name in tensors})
            return f({name: inputs[name] for name in given})

        (_, reported), grads = self._xp.value_and_grad(objective, tensors | given)
        for name, grad in grads.items():
            wide = self._xp.astype(grad, "float32")
            self._totals[name] = self._totals[name] + wide if name in self._totals else wide
        self._xp.eval([self._totals[name] for name in grads], reported)
        return reported

    def _report(self, reported: Params) -> None:
        self._log_probs.append(self._xp.to_host(reported.pop(_LOG_PROBS)))
        for name, total in reported.items():
            self._sums[name] = self._sums.get(name, 0.0) + float(total)
