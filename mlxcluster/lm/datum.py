"""`Datum`: what every way of training a language model comes down to, together with a `Loss`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mlxcluster.arrays import Array, Host, Params

# Sequences are packed into micro-batches of up to so many tokens, padding included.
PACKED_TOKENS = 1024
# A GPU that holds the whole model takes more, since each micro-batch costs thousands of launches.
PACKED_TOKENS_IN_ONE_PASS = 8192
# Among a loss's extras, a matrix of tokens by sequences, with a 1 where the token is in that one.
IN_SEQUENCE = "in_sequence"
_LEAST_SEQUENCES = 8


class Datum(NamedTuple):
    """One sequence to learn from."""

    tokens: list[int]
    loss_mask: list[bool]
    # Neighbours that agree in so many first tokens, none of them trained, compute those once.
    shared_prefix: int = 0
    # For the loss, such as an advantage: a number, one for each trained token, or None.
    extras: Mapping[str, Any] = MappingProxyType({})

    @classmethod
    def completing(
        cls,
        prompt: Sequence[int],
        completion: Sequence[int],
        is_trained: Sequence[bool] | None = None,
        /,
        **extras: Any,
    ) -> "Datum":
        mask = [False] * len(prompt) + list(is_trained or [True] * len(completion))
        return cls([*prompt, *completion], mask, len(prompt), extras)

    @property
    def start(self) -> int:
        """Of the first token that is trained."""
        return self.loss_mask.index(True)

    @property
    def trained(self) -> int:
        return sum(self.loss_mask[1:])


# From the log-probabilities and the extras of some trained tokens: sums over those tokens. The one
# named "loss" is differentiated. Padding has zeros throughout, and must add nothing to any sum.
# It may be compiled, so it is a pure function of those arrays.
Loss: TypeAlias = Callable[[Array, Params], Params]


def sequence_sums(values_p: Array, extras: Params) -> Array:
    """Within a `Loss`: the sum over each sequence of the micro-batch, in order, and then zeros.

    A sequence is never divided among micro-batches, so its sum is whole.
    """
    return (values_p[:, None] * extras[IN_SEQUENCE]).sum(0)


def at_tokens(values_b: Array, extras: Params) -> Array:
    """Within a `Loss`: each sequence's value, at every one of its tokens."""
    return (values_b * extras[IN_SEQUENCE]).sum(1)


def count_trained(data: Sequence[Datum]) -> int:
    return sum(datum.trained for datum in data)


def count_inputs(data: Sequence[Datum]) -> int:
    return sum(len(datum.tokens) - 1 for datum in data)


def cross_entropy(log_probs: Array, extras: Params) -> Params:
    return {"loss": -log_probs.sum()}


class Rows(NamedTuple):
    """Data that go through the model together, from position `first` on."""

    data: Sequence[Datum]
    first: int = 0

    @property
    def inputs(self) -> list[list[int]]:
        return [datum.tokens[self.first : -1] for datum in self.data]

    @property
    def predicting(self) -> Host:
        """Which of the inputs, end to end, are followed by a trained token."""
        return np.flatnonzero(np.concatenate([d.loss_mask[self.first + 1 :] for d in self.data]))

    @property
    def targets(self) -> Host:
        return np.concatenate([d.tokens[self.first + 1 :] for d in self.data])[self.predicting]

    @property
    def extras(self) -> dict[str, Host]:
        """For each trained token. With any of the data's own comes IN_SEQUENCE."""
        names = [name for name, value in self.data[0].extras.items() if value is not None]
        found = {
            name: np.concatenate(
                [np.full(d.trained, d.extras[name], np.float32) for d in self.data]
            )
            for name in names
        }
        if not found:
            return found
        # A power of two, so that few shapes are compiled.
        width = max(_LEAST_SEQUENCES, 1 << (len(self.data) - 1).bit_length())
        one_hot_bb = np.eye(len(self.data), width, dtype=np.float32)
        return found | {IN_SEQUENCE: one_hot_bb.repeat([d.trained for d in self.data], 0)}


class PrefixGroup(NamedTuple):
    prefix: list[int]  # Perhaps empty. It stops short of the last shared token, which predicts.
    micro_batches: list[Rows]


def by_prefix(data: Sequence[Datum], micro_batch: int | None = None) -> Iterator[PrefixGroup]:
    """The data that train a token, in order, and `micro_batch` at a time or else packed."""
    most_rows, most_tokens = (micro_batch, math.inf) if micro_batch else (math.inf, PACKED_TOKENS)
    group = None
    for datum in (datum for datum in data if datum.trained):
        prefix = datum.tokens[: max(datum.shared_prefix - 1, 0)]
        if group is None or group.prefix != prefix:
            yield from [group] if group else []
            group = PrefixGroup(prefix, [])
        joined = [*group.micro_batches[-1].data, datum] if group.micro_batches else []
        width = max((len(each.tokens) - len(prefix) for each in joined), default=0)
        if joined and len(joined) <= most_rows and len(joined) * width <= most_tokens:
            group.micro_batches[-1] = Rows(joined, len(prefix))
        else:
            group.micro_batches.append(Rows([datum], len(prefix)))
    yield from [group] if group else []


def per_datum(parts: Sequence[Host], data: Sequence[Datum]) -> list[Host]:
    """From the micro-batches' values for each trained token."""
    values_n = np.concatenate(parts) if parts else np.zeros(0, np.float32)
    return np.split(values_n, np.cumsum([datum.trained for datum in data]))[:-1]
