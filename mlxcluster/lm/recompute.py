"""Gradient checkpointing (Chen et al., 2016): one block's activations at a time.

The forward pass keeps only what enters each block. The backward pass runs each block again, and
pulls the gradient through it before it turns to the next. That costs one more forward pass. It
is written on `value_and_grad`, so that it is the same on every backend, and lazy MLX too frees a
block before it starts another.
"""

from collections.abc import Callable, Sequence
from functools import partial

from mlxcluster.arrays import Array, Params
from mlxcluster.lm.decoder import Tokens
from mlxcluster.lm.shared_prompt import Passage, SharedPromptDecoder

_HIDDEN = "hidden"
# From the last block's output: a sum, and any extras.
Top = Callable[[Array], tuple[Array, Params]]


class Recomputation:
    """One prompt's gradient. `bind` sets any of the network's trainable tensors."""

    def __init__(
        self, decoder: SharedPromptDecoder, bind: Callable[[Params], None], params: Params
    ) -> None:
        self._decoder, self._xp, self._bind, self._params = decoder, decoder.xp, bind, params
        self._of_block = {
            block: {name: x for name, x in params.items() if name.startswith(f"{block}.")}
            for block in decoder.blocks
        }
        inside = {name for tensors in self._of_block.values() for name in tensors}
        self._ends = {name: x for name, x in params.items() if name not in inside}
        self._totals: Params = {}

    def gradient(
        self, prompt: Tokens, batches: Sequence[tuple[Sequence[Tokens], Top]]
    ) -> tuple[Params, list[Params]]:
        reading, results = self._decoder.reading(prompt), []
        prompt_inputs, shared = self._forward(reading, {})
        for completions, top in batches:
            passage = self._decoder.continuing(prompt, completions)
            inputs, _ = self._forward(passage, shared)
            results.append(self._pull(partial(self._top, top), self._ends, {_HIDDEN: inputs.pop()}))
            self._backward(passage, inputs, shared)
        self._backward(reading, prompt_inputs[:-1], {})
        return {name: self._totals[name] for name in self._params}, results

    def _forward(self, passage: Passage, shared: Params) -> tuple[list[Array], Params]:
        """What enters each block and what leaves the last, and a prompt's memory."""
        self._bind(self._params)
        inputs, memory = [self._decoder.embed(passage)], Params()
        for block in self._decoder.blocks:
            hidden, kept = self._decoder.run(passage, inputs[-1], shared, [block])
            inputs.append(hidden)
            memory |= {} if shared else kept
            self._xp.eval(hidden, kept)
        return inputs, memory

    def _backward(self, passage: Passage, inputs: list[Array], shared: Params) -> None:
        for block, tensors in reversed(self._of_block.items()):
            if not tensors:  # Nor has any below it.
                break
            memory = {name: x for name, x in shared.items() if name.startswith(f"{block}/")}
            given = memory | {_HIDDEN: inputs.pop()}
            self._pull(partial(self._block, passage, block), tensors, given)
        if self._ends:
            self._pull(
                lambda _: self._owed({_HIDDEN: self._decoder.embed(passage)}), self._ends, {}
            )
        self._totals.pop(_HIDDEN, None)

    def _top(self, top: Top, given: Params) -> tuple[Array, Params]:
        return top(given[_HIDDEN])

    def _block(self, passage: Passage, block: str, given: Params) -> tuple[Array, Params]:
        shared = {name: x for name, x in given.items() if name != _HIDDEN}
        hidden, kept = self._decoder.run(passage, given[_HIDDEN], shared, [block])
        return self._owed({_HIDDEN: hidden} | ({} if shared else kept))

    def _owed(self, outputs: Params) -> tuple[Array, Params]:
        """A sum whose gradient pulls back what later passes owe these outputs."""
        debts = {name: self._totals.pop(name) for name in outputs if name in self._totals}
        return sum(self._xp.sum(outputs[name] * debt) for name, debt in debts.items()), {}

    def _pull(
        self, f: Callable[[Params], tuple[Array, Params]], tensors: Params, given: Params
    ) -> Params:
        """Add the gradient of `f(given)` to the totals of `tensors` and `given`."""

        def objective(inputs: Params) -> tuple[Array, Params]:
            self._bind({name: inputs[name] for name in tensors})
            return f({name: inputs[name] for name in given})

        (_, extras), grads = self._xp.value_and_grad(objective, tensors | given)
        for name, grad in grads.items():
            self._totals[name] = self._xp.astype(grad, "float32") + self._totals.get(name, 0)
        self._xp.eval([self._totals[name] for name in grads], extras)
        return extras
