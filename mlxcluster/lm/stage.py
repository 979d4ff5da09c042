"""`Stage`: consecutive blocks of the model that mlx-lm or transformers built.

Training, rollouts, evaluation and serving all compute through one. A rank that holds the whole
model has a stage of all its blocks.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, indices, pytree
from mlxcluster.errors import ClusterError, InputError, is_out_of_memory
from mlxcluster.inference import states
from mlxcluster.inference.attention import Attend, Attention
from mlxcluster.inference.decoder import Caching
from mlxcluster.inference.states import State
from mlxcluster.lm import linear_attention
from mlxcluster.lm.backend import side_of
from mlxcluster.lm.cut import Cut, Exit, units_of
from mlxcluster.lm.delta_rule import DeltaRule
from mlxcluster.lm.grid import Grid
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weights import ModelBackend

log = logging.getLogger(__name__)

_MOST_EXTRA_OUTPUTS = 4


class Library(Protocol):
    """Calls a library's model, whose blocks go through a `Cut`. Each backend has one."""

    # The length beyond which the rotary embedding changes for all positions, if there is one.
    rope_switch: int | None

    def new_state(self, *, our_attention: bool) -> State:
        """An empty cache. With our attention, it will hold only what other layers keep."""

    def __call__(
        self,
        tokens_bt: Array,
        starts_b: Host | None = None,
        attention: Attend | None = None,
        state: State = None,
        *,
        training: bool | None = None,
    ) -> Array:
        """The logits. `state` is changed in place. `training` is None where no block runs."""


class Past(NamedTuple):
    """What some blocks remember of one sequence, in a form that has a gradient."""

    length: int = 0
    keys_and_values: Sequence[tuple[Array, Array]] = ()
    state: State = None


class Stage:
    """Make it before loading any weights, since their NaNs show what each block depends on.

    Its `caching` is the slowest until `lm/probe.py` has found a faster one to be right.
    """

    def __init__(
        self,
        model: ModelBackend,
        source: ModelSource,
        xp: Backend,
        dtype: str,
        blocks: range | None = None,
    ) -> None:
        self.model, self.source, self.xp, self.dtype = model, source, xp, dtype
        self._cut, self._depth = Cut(), len(model.layers)
        self._library: Library = side_of(xp, "stage").Library(model, xp, self._cut)
        self.caching = Caching.NONE
        self.has_linear_attention: bool = side_of(xp, "linear_attention").hook(model.library)
        self.delta_rule: DeltaRule | None = None  # The library's own, until the probe has run.
        self._unused_state: State = None  # What the library gets where we keep all the keys.
        self.blocks = range(self._depth) if blocks is None else blocks
        self.units = units_of(source.text_config, self._depth)
        self._is_divisible = True
        self.can_cut = True  # Or else its hidden states are its logits.
        self.blocks_read_ends = False  # As Gemma 4's, which get an embedding each.
        self.hidden_shape: tuple[int, ...] = ()
        self._discover()
        if model.blocks_share_weights:
            self.keep_whole(can_cut=self.can_cut)

    def keep_whole(self, *, can_cut: bool) -> None:
        self.units, self.can_cut, self._is_divisible = [range(self._depth)], can_cut, False

    def require_cuts(self) -> None:
        if not self._is_divisible:
            raise self.cannot_be_split()

    def cannot_be_split(self) -> InputError:
        return InputError(
            f"{self.source.name} cannot be split on {self.xp.name}, since its layers share more "
            "than the hidden state. Pass --parallel dp."
        )

    def gate_lora(self, weights_na: Array | None) -> None:
        gate = self.model.lora.gate
        gate.weights_na = None if weights_na is None else self.xp.astype(weights_na, self.dtype)

    def embed(self, tokens_bt: Array) -> Array:
        return self._hidden(functools.partial(self._library, tokens_bt), range(0), tokens_bt, None)

    def logits(self, hidden_nd: Array) -> Array:
        if not self.can_cut:
            return hidden_nd
        tokens_n1 = self.xp.zeros((hidden_nd.shape[0], 1), "int32")
        x = hidden_nd.reshape(*tokens_n1.shape, *self.hidden_shape)
        head = range(self._depth, self._depth)
        logits_n1v = self._cut.run(functools.partial(self._library, tokens_n1), head, x)
        return logits_n1v.reshape(hidden_nd.shape[0], -1)

    def plain(self, tokens_bt: Array, x_nd: Array | None, blocks: range | None) -> Array:
        """The library's own forward pass, with no cache. With no `blocks`, its logits."""
        forward = functools.partial(self._library, tokens_bt, training=True)
        return self._hidden(forward, blocks, tokens_bt, x_nd)

    def run(
        self,
        tokens_bt: Array,
        starts_b: Host,
        x_nd: Array | None,
        attention: Attend | None,
        state: State,
        blocks: range | None = None,
        *,
        training: bool = False,
    ) -> tuple[Array, State]:
        """The output for each token, and the state after them. The one given is used up."""
        blocks = self.blocks if blocks is None else blocks
        if self.caching is Caching.NONE or (training and self.caching.rereads_to_train):
            return self._reread(tokens_bt, x_nd, state, blocks)
        if self.caching is Caching.STEPWISE and state is not None and tokens_bt.shape[1] > 1:
            return self._step_through(tokens_bt, starts_b, x_nd, state, blocks)
        if switch := self._library.rope_switch:  # The state then also holds the tokens so far.
            if attention is not None:
                raise NotImplementedError("the longest row would choose the others' RoPE")
            if starts_b[0] + tokens_bt.shape[1] > switch and starts_b[0] <= switch:
                return self._restart(tokens_bt, x_nd, state, blocks, training)
            seen, state = state or (tokens_bt[:, :0], None)
        if self.caching is Caching.PACKED:
            state = self._unused_state
        if state is None:
            state = self._library.new_state(our_attention=attention is not None)
        forward = functools.partial(
            self._library, tokens_bt, starts_b, attention, state, training=training
        )
        hidden_nd = self._hidden(forward, blocks, tokens_bt, x_nd)
        if self.caching is Caching.PACKED:
            if state is not self._unused_state and states.arrays_in(state):
                raise NotImplementedError("a layer keeps a state of its own")
            self._unused_state = state
            return hidden_nd, None
        return hidden_nd, (self.xp.concat([seen, tokens_bt], 1), state) if switch else state

    def forward(
        self,
        rows: Sequence[Sequence[int]],
        x_nd: Array | None = None,
        past: Past = Past(),  # noqa: B008
        blocks: range | None = None,
    ) -> tuple[Array, Past]:
        """Differentiably: the output for rows that all continue `past`, laid end to end.

        For one row with no past, the second result is the past of rows that continue it.
        """
        xp, is_packed = self.xp, self.caching is Caching.PACKED
        if len({self.has_switched(past.length + len(row)) for row in rows}) > 1:
            return self._row_by_row(rows, x_nd, past, blocks), Past()
        grid = Grid(xp, rows, padded=not is_packed)
        starts_b = np.full(len(rows), past.length)
        if is_packed:
            starts_b = past.length + np.concatenate([np.arange(len(row)) for row in rows])
        written: list[tuple[Array, Array]] = []

        def store(layer: int, k_nhd: Array, v_nhd: Array) -> tuple[Array, Array]:
            written.append((k_nhd, v_nhd))
            if not past.length:
                return k_nhd, v_nhd
            keys, values = past.keys_and_values[layer]
            return xp.concat([keys, k_nhd]), xp.concat([values, v_nhd])

        attention = None
        if self.caching.uses_slots:
            attention = Attention(xp, grid.spans(past.length), store)
        state = states.select(xp, past.state, [0] * len(rows))
        hidden_nd, state = self.run(
            grid.tokens_bt, starts_b, grid.pad(x_nd), attention, state, blocks, training=True
        )
        return grid.unpad(hidden_nd), Past(len(rows[0]), written, state)

    def has_switched(self, tokens: int) -> bool:
        """Whether a sequence of so many is past the change of LongRoPE's factors."""
        return tokens > (self._library.rope_switch or tokens)

    def _row_by_row(
        self, rows: Sequence[Sequence[int]], x_nd: Array | None, past: Past, blocks: range | None
    ) -> Array:
        """Or the longest would choose the others' rotary embedding."""
        outputs, end = [], 0
        for row in rows:
            start, end = end, end + len(row)
            own_nd = None if x_nd is None else x_nd[start:end]
            outputs.append(self.forward([row], own_nd, past, blocks)[0])
        return self.xp.concat(outputs)

    def _hidden(
        self, forward: Callable[[], Array], blocks: range | None, tokens_bt: Array, x: Array | None
    ) -> Array:
        x = None if x is None else x.reshape(*tokens_bt.shape, *self.hidden_shape)
        try:
            with linear_attention.using(self.delta_rule):
                hidden = self._cut.run(forward, blocks if self.can_cut else None, x)
        except Exit as cut:
            hidden = cut.args[0]
        return hidden.reshape(tokens_bt.shape[0] * tokens_bt.shape[1], -1)

    def _reread(
        self, tokens_bt: Array, x_nd: Array | None, state: State, blocks: range
    ) -> tuple[Array, State]:
        """With no cache, the state is the input so far."""
        (b, t), inputs = tokens_bt.shape, [tokens_bt]
        if x_nd is not None:
            inputs.append(x_nd.reshape(b, t, -1))
        if state:
            inputs = [self.xp.concat(pair, 1) for pair in zip(state, inputs, strict=True)]
        hidden = self.plain(inputs[0], None if x_nd is None else inputs[1], blocks)
        return _last_tokens(hidden, b, t), inputs

    def _step_through(
        self, tokens_bt: Array, starts_b: Host, x_nd: Array | None, state: State, blocks: range
    ) -> tuple[Array, State]:
        (b, t), outputs = tokens_bt.shape, []
        for i in range(t):
            x_bd = None if x_nd is None else x_nd.reshape(b, t, -1)[:, i]
            tokens_b1 = tokens_bt[:, i : i + 1]
            hidden_bd, state = self.run(tokens_b1, starts_b + i, x_bd, None, state, blocks)
            outputs.append(hidden_bd[:, None])
        return self.xp.concat(outputs, 1).reshape(b * t, -1), state

    def _restart(
        self, tokens_bt: Array, x_nd: Array | None, state: State, blocks: range, training: bool
    ) -> tuple[Array, State]:
        """The rotary embedding changes at this length, so the cached keys are made again."""
        b, t = tokens_bt.shape
        if state and (x_nd is not None or len(blocks) < self._depth):
            raise InputError(
                f"{self.source.name} changes its rotary embedding after "
                f"{self._library.rope_switch} tokens, and beyond that runs only as a whole. Allow "
                "fewer tokens, or pass --parallel dp with no --grad-checkpoint."
            )
        all_bt = self.xp.concat([state[0], tokens_bt], 1) if state else tokens_bt
        cache = self._library.new_state(our_attention=False)
        forward = functools.partial(
            self._library, all_bt, np.zeros(b, int), None, cache, training=training
        )
        hidden = self._hidden(forward, blocks, all_bt, x_nd)
        return _last_tokens(hidden, b, t), (all_bt, cache)

    def _discover(self) -> None:
        """What blocks take and return, found without running one."""
        xp, tokens_bt = self.xp, indices(self.xp, np.ones((7, 2)))

        def arguments_of(block: int, x: Array | None) -> tuple[Any, ...]:
            try:
                self._cut.run(functools.partial(self._library, tokens_bt), range(block, block), x)
            except Exit as cut:
                return cut.args
            raise NotImplementedError("the model does not call its blocks")

        # Try blocks that return the hidden state alone, and then tuples of each length.
        for self._cut.extra_outputs in (None, *range(_MOST_EXTRA_OUTPUTS + 1)):
            with unless_unsupported():
                first = arguments_of(0, None)[0]
                x = xp.zeros(first.shape, xp.dtype(first))
                last, *others = arguments_of(self._depth - 1, x if self._depth > 1 else None)
                if last.shape == first.shape and tuple(first.shape[:2]) == tokens_bt.shape:
                    self.hidden_shape = tuple(first.shape[2:])
                    given = [x for x in pytree.flatten(others).values() if hasattr(x, "reshape")]
                    has_nan = (xp.to_host(x != x).any() for x in given)  # From unloaded weights.
                    self.blocks_read_ends = any(has_nan)
                    return
        self.keep_whole(can_cut=False)


def _last_tokens(hidden_nd: Array, rows: int, tokens: int) -> Array:
    """So many of each row, laid end to end again."""
    return hidden_nd.reshape(rows, -1, hidden_nd.shape[1])[:, -tokens:].reshape(rows * tokens, -1)


@contextlib.contextmanager
def unless_unsupported() -> Iterator[None]:
    """Try what a model may not support, which its library says with any kind of error."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, ClusterError):
            raise
        log.debug(f"A trial of the model failed: {error!r}", exc_info=True)
