"""Running only some of a library model's blocks, with no knowledge of its architecture.

The library's forward pass is called as usual, so it still makes the masks, the rotary embedding
and the scales. But each block is wrapped. Those before the stage return at once, the last of them
with the received activations, and the stage's last block leaves the pass by an exception.

Whatever else a skipped block would have given is NaN or a token that cannot be used. So a model
that needs more than the hidden state at a cut fails there, and never computes something else.
"""

from collections.abc import Callable, Mapping
from typing import Any

from mlxcluster import cancel
from mlxcluster.arrays import Array

_SKIPPED = object()


class Exit(Exception):
    """Carries the hidden state at the cut, and then what else the next block would have got."""


class NeedsEarlierBlocks(Exception):
    """A block has failed on what a skipped one did not give."""


class Cut:
    def __init__(self) -> None:
        self.extra_outputs: int | None = None  # Where blocks return a tuple.
        self.is_in_block = False
        self._next = 0
        self._blocks: range | None = None
        self._x: Array | None = None
        self._nan: Array | None = None

    def run(self, forward: Callable[[], Array], blocks: range | None, x: Array | None) -> Array:
        """`forward` with only these blocks, from `x` or else from the embedding.

        With no blocks, that is the embedding at the start and the head at the end. None is all.
        """
        self._blocks, self._x, self._next = blocks, x, 0
        try:
            return forward()
        finally:
            self._blocks = self._x = self._nan = None
            self.is_in_block = False

    def call(self, number: int, block: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What a wrapped block does."""
        if (blocks := self._blocks) is None:
            return block(*args, **kwargs)
        if number != self._next:
            raise NotImplementedError("the model does not call each block once, in order")
        self._next += 1
        if number < blocks.start:
            hidden = self._x if number == blocks.start - 1 else self._unknown()
            extras = self.extra_outputs
            return hidden if extras is None else (hidden, *[_SKIPPED] * extras)
        if not args:  # Then the hidden state is the first keyword, if it lacks the usual name.
            name = "hidden_states" if "hidden_states" in kwargs else next(iter(kwargs))
            args = (kwargs.pop(name),)
        if number >= blocks.stop:
            raise Exit(*args, kwargs)
        if number == 0 and self._x is not None:
            args = (self._x, *args[1:])
        cancel.check()
        self.is_in_block = True
        try:
            output = block(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            if any(x is _SKIPPED for x in (*args, *kwargs.values())):
                raise NeedsEarlierBlocks from error
            raise
        self.is_in_block = False
        if number == blocks.stop - 1:
            raise Exit(output[0] if isinstance(output, tuple | list) else output)
        return output

    def _unknown(self) -> Array:
        if self._nan is None:
            assert self._x is not None
            self._nan = self._x + float("nan")
        return self._nan


def units_of(config: Mapping[str, Any], blocks: int) -> list[range]:
    """The runs of blocks between which a model can be cut.

    Gemma 3n's and 4's last blocks attend to the keys of earlier ones, and so stay with those.
    """
    first = blocks - 1
    if shared := config.get("num_kv_shared_layers"):
        kinds = config.get("layer_types") or ()
        last_of_kind = {kind: i for i, kind in enumerate(kinds[: blocks - shared])}
        first = min(last_of_kind.values(), default=0)
    return [*(range(i, i + 1) for i in range(first)), range(first, blocks)]
