"""Running a model over completions of a prompt: the interface, and the way that always works."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from mlxcluster.arrays import Array, Arrays, Backend, Params
from mlxcluster.lm.backend import ModelBackend

Tokens: TypeAlias = Sequence[int]


class Generation(Protocol):
    """Rows in the middle of being sampled. Row `p * group_size + g` continues prompt `p`."""

    def next_logits(self, rows: Sequence[int], tokens: Tokens | Array) -> Array:
        """Append a token to each of these rows: at first, the last of its prompt.

        Rows come in ascending order, and one that is left out once never returns.
        """


class Decoder(Protocol):
    def start(
        self, prompts: Sequence[Tokens], group_size: int, memories: Sequence[Params]
    ) -> Generation:
        """`memories` are the prompts' `prefill`."""

    def prefill(self, prompt: Tokens) -> Params:
        """Whatever all completions of this prompt can share."""

    def features(self, prompt: Tokens, shared: Params, completions: Sequence[Tokens]) -> Array:
        """A row for each token of the completions, laid end to end."""

    def head(self, features_nd: Array) -> Array:
        """From some of those rows, the logits that predict their tokens."""


def indices(xp: Arrays, values: Any) -> Array:
    """An array that is on the device already stays there."""
    is_on_device = hasattr(values, "shape") and not isinstance(values, np.ndarray)
    return values if is_on_device else xp.asarray(np.asarray(values, np.int32))


class PlainDecoder:
    """Any model, through its library's own forward pass. Every row repeats the prompt."""

    def __init__(self, network: ModelBackend, xp: Backend) -> None:
        self._network = network
        self._xp = xp

    def start(
        self, prompts: Sequence[Tokens], group_size: int, memories: Sequence[Params]
    ) -> Generation:
        return _PlainGeneration(self._network, self._xp, prompts, group_size)

    def prefill(self, prompt: Tokens) -> Params:
        return {}

    def head(self, features_nd: Array) -> Array:
        return features_nd

    def features(self, prompt: Tokens, shared: Params, completions: Sequence[Tokens]) -> Array:
        xp, width = self._xp, max(map(len, completions))
        # Padding follows the real tokens, so a causal model needs no mask to ignore it.
        rows = [[*prompt, *c[:-1], *[0] * (width - len(c))] for c in completions]
        logits_btv = self._network.forward(indices(xp, rows), width)
        real = [b * width + t for b, c in enumerate(completions) for t in range(len(c))]
        return xp.take(logits_btv.reshape(len(rows) * width, -1), indices(xp, real))


class _PlainGeneration:
    """One batch per prompt, so that nothing is padded. A group ends when its last row does."""

    def __init__(
        self, network: ModelBackend, xp: Backend, prompts: Sequence[Tokens], group_size: int
    ) -> None:
        self._network = network
        self._xp = xp
        self._group_size = group_size
        self._unread = {p: list(prompt[:-1]) for p, prompt in enumerate(prompts)}
        self._caches: dict[int, Any] = {}

    def next_logits(self, rows: Sequence[int], tokens: Tokens | Array) -> Array:
        groups: dict[int, dict[int, int]] = {}
        for row, token in zip(rows, indices(self._xp, tokens).tolist(), strict=True):
            groups.setdefault(row // self._group_size, {})[row % self._group_size] = token
        self._caches = {p: self._caches.get(p) for p in groups}
        found = []
        for p, live in groups.items():
            unread = self._unread.pop(p, [])
            batch = indices(self._xp, [[*unread, live.get(g, 0)] for g in range(self._group_size)])
            logits_bv, self._caches[p] = self._network.advance(batch, self._caches[p])
            found.append(self._xp.take(logits_bv, indices(self._xp, list(live))))
            self._xp.eval(found[-1])
        return self._xp.concat(found)
