"""One stage's part in the gradient of a loss over sequences that share a prefix.

The prefix has one backward pass, however many micro-batches continue it. Each of those takes the
prefix's KV cache as an input, and the gradients with respect to that cache are accumulated. Then
they are backpropagated through the prefix.

Gradient checkpointing (Chen et al., 2016) does the same between blocks. The forward pass keeps only
what enters each, and the backward pass runs each again. All this is written on `with_pullback`, so
it is the same on every backend.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlxcluster.arrays import Array, Params
from mlxcluster.arrays.protocol import Pullback
from mlxcluster.inference import states
from mlxcluster.lm.datum import Datum, Loss, Rows
from mlxcluster.lm.gradient import Launched
from mlxcluster.lm.head import CHUNK_TOKENS, Head
from mlxcluster.lm.passes import Pass
from mlxcluster.lm.stage import Past, Stage
from mlxcluster.lm.tuning import Tuning
from mlxcluster.lm.weight_mapping import block_of

_HIDDEN, _LOG_PROBS = "/hidden", "/log_probs"


class _Taped(NamedTuple):
    """A forward pass through some blocks, which awaits its backward pass."""

    outputs: list[str]
    pullback: Pullback


class Backward:
    """Adds up the gradients of `params`, which are the trainable tensors that this stage uses."""

    def __init__(
        self,
        stage: Stage,
        tuning: Tuning,
        params: Params,
        loss: Loss,
        temperature: float,
        *,
        recomputes: bool,
    ) -> None:
        self.xp = stage.xp
        self._stage, self._bind, self._params = stage, tuning.bind, params
        self._ends = {name: x for name, x in params.items() if block_of(name) is None}
        self._loss, self._head = loss, Head(stage, temperature, trains=bool(self._ends))
        self._recomputes = recomputes
        blocks = {block_of(name) for name in tuning.shapes}
        self._lowest = min(-1 if block is None else block for block in blocks)  # That trains.
        self._units = self._runs_of_blocks()
        self._prefix: tuple[int, list[Past]] = -1, []
        self._tapes: dict[int, list[_Taped]] = {}
        self._totals: Params = {}
        self._reports: list[Params] = []
        self._bind(params)

    def forward(self, step: Pass, x_nd: Array | None) -> Array:
        if not step.continues:
            self._prefix = step.id, [Past()] * len(self._units)
        tape, presents = self._tapes.setdefault(step.id, []), []
        for blocks, past in zip(self._units, self._prefix[1], strict=True):
            x_nd, present = self._forward(step, blocks, x_nd, past, tape)
            presents.append(present)
        if step.is_prefix:
            self._prefix = step.id, presents
        return x_nd

    def top(self, rows: Rows, hidden_nd: Array) -> Array:
        if self._ends and self._recomputes and len(rows.targets) > CHUNK_TOKENS:
            return self._top_in_chunks(rows, hidden_nd)

        def objective(inputs: Params) -> tuple[Array, Params]:
            self._bind({name: inputs[name] for name in self._ends})
            sums, log_probs = self._head.loss(self._loss, inputs[_HIDDEN], rows)
            return sums["loss"], sums | {_LOG_PROBS: log_probs}

        (_, report), grads = self.xp.value_and_grad(objective, self._ends | {_HIDDEN: hidden_nd})
        self._reports.append(report)
        cotangent_nd = grads.pop(_HIDDEN)
        self._add(grads, cotangent_nd)
        return cotangent_nd

    def backward(self, id: int, cotangent_nd: Array | None) -> Array | None:
        tape = self._tapes.pop(id)
        while tape:
            outputs, pullback = tape.pop()
            cotangents = {name: self._totals.pop(name) for name in outputs if name in self._totals}
            if cotangent_nd is not None:
                cotangents[_HIDDEN] = cotangent_nd
            grads = pullback(cotangents)
            cotangent_nd = grads.pop(_HIDDEN, None)
            self._add(grads, cotangent_nd)
        return cotangent_nd

    def result(self, data: Sequence[Datum]) -> Launched:
        """`data` are those that the passes were made from."""
        totals, zeros = self._totals, self.xp.zeros
        grads = {n: totals[n] if n in totals else zeros(x.shape) for n, x in self._params.items()}
        log_probs = [report.pop(_LOG_PROBS) for report in self._reports]
        return Launched(self.xp, grads, self._reports, log_probs, data)

    def _top_in_chunks(self, rows: Rows, hidden_nd: Array) -> Array:
        """The gradient of a head that trains needs the loss's, and that needs every token. So each
        chunk's logits are made twice: for the loss, and then for the backward pass."""
        xp, head = self.xp, self._head
        extras = {name: xp.asarray(x) for name, x in rows.extras.items()}

        def loss(inputs: Params) -> tuple[Array, Params]:
            sums = self._loss(inputs[_LOG_PROBS], extras)
            return sums["loss"], sums | inputs

        self._bind(self._ends)
        (_, report), slopes = xp.value_and_grad(loss, {_LOG_PROBS: head.score(hidden_nd, rows)})
        self._reports.append(report)
        (hidden_pd, targets_p), cotangents = head.predicting(hidden_nd, rows), []
        for chunk in head.chunks(len(targets_p)):

            def share(inputs: Params, chunk: slice = chunk) -> tuple[Array, Params]:
                self._bind({name: inputs[name] for name in self._ends})
                log_probs_p = head.log_probs(inputs[_HIDDEN], targets_p[chunk])
                return xp.sum(log_probs_p * slopes[_LOG_PROBS][chunk]), {}

            _, grads = xp.value_and_grad(share, self._ends | {_HIDDEN: hidden_pd[chunk]})
            cotangents.append(grads.pop(_HIDDEN))
            self._add(grads, cotangents[-1])
        _, [cotangent_nd] = xp.vjp(
            lambda x_nd: head.predicting(x_nd, rows)[:1], [hidden_nd], [xp.concat(cotangents)]
        )
        xp.eval(cotangent_nd)
        return cotangent_nd

    def _runs_of_blocks(self) -> list[range]:
        """Those below the lowest that trains, and then the others, together or one by one."""
        blocks = self._stage.blocks
        units = [unit for unit in self._stage.units if unit.start in blocks]
        trained = [unit for unit in units if unit.stop > self._lowest]
        if not trained:
            return [blocks]
        frozen = range(blocks.start, trained[0].start)
        runs = trained if self._recomputes else [range(frozen.stop, blocks.stop)]
        return [frozen, *runs] if frozen else runs

    def _forward(
        self, step: Pass, blocks: range, x_nd: Array | None, past: Past, tape: list[_Taped]
    ) -> tuple[Array, Past]:
        stage, prefix, presents = self._stage, self._prefix[0], [Past()]
        tensors = {n: x for n, x in self._params.items() if block_of(n) in blocks}
        if x_nd is None or stage.blocks_read_ends:
            tensors |= self._ends

        def run(inputs: Params) -> Params:
            self._bind({name: inputs[name] for name in tensors})
            given = _replaced(past, prefix, blocks, inputs)
            hidden_nd, present = stage.forward(step.rows, inputs.get(_HIDDEN, x_nd), given, blocks)
            presents[0] = present if step.is_prefix else Past()
            # A prefix predicts nothing, so lazy MLX need not finish its last block.
            is_unused = step.is_prefix and blocks.stop == len(stage.model.layers)
            outputs = {} if is_unused else {_HIDDEN: hidden_nd}
            return outputs | self._named(presents[0], step.id, blocks)

        inputs = tensors | self._named(past, prefix, blocks)
        if x_nd is not None and blocks.start > self._lowest:
            inputs[_HIDDEN] = x_nd
        if blocks.stop <= self._lowest:
            outputs = run(inputs)
            self.xp.eval(outputs)
        else:
            outputs, pullback = self._with_pullback(run, inputs)
            tape.append(_Taped([name for name in outputs if name != _HIDDEN], pullback))
        return outputs.get(_HIDDEN), _replaced(presents[0], step.id, blocks, outputs)

    def _with_pullback(
        self, f: Callable[[Params], Params], inputs: Params
    ) -> tuple[Params, Pullback]:
        if not self._recomputes:
            return self.xp.with_pullback(f, inputs)

        def recompute(cotangents: Params) -> Params:
            _, pullback = self.xp.with_pullback(f, inputs)
            return pullback(cotangents)

        self.xp.eval(outputs := f(inputs))
        return outputs, recompute

    def _named(self, past: Past, id: int, blocks: range) -> Params:
        """The arrays of a prefix's past that have a gradient."""
        arrays = enumerate(states.arrays_in(past[1:]))
        return {f"/{id}/{blocks}/{i}": x for i, x in arrays if "float" in self.xp.dtype(x)}

    def _add(self, grads: Params, cotangent_nd: Array | None) -> None:
        for name, grad in grads.items():
            wide = self.xp.astype(grad, "float32")
            self._totals[name] = self._totals[name] + wide if name in self._totals else wide
        # Lazy MLX frees a pass's activations only once all that was asked of it is computed.
        self.xp.eval([self._totals[name] for name in grads], self._reports[-1:], cotangent_nd)


def _replaced(past: Past, id: int, blocks: range, named: Params) -> Past:
    arrays = enumerate(states.arrays_in(past[1:]))
    new = [named.get(f"/{id}/{blocks}/{i}", x) for i, x in arrays]
    return Past(past.length, *states.with_arrays(past[1:], new))
