"""The layers that mix tokens: for rows that share a prompt, and for sequences that are served.

Everything else in a block treats tokens one by one, so it runs on a flat list of the real
ones. Only these layers lay them out on a grid of (prompt, row, position).

Axes: n flat token, p prompt, g row of a group, t new position, l prompt position,
h head (of keys and values), r query heads per h, d feature, w convolution window.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from mlxcluster.arrays import Array, Backend, Params
from mlxcluster.lm.backend import Layer, ModelBackend
from mlxcluster.lm.decoder import indices
from mlxcluster.lm.families import Family
from mlxcluster.lm.history import Span

_HIDDEN = -1e30  # Finite, so that a row with nothing to see gives no NaN.


class Grid:
    """Where the flat tokens stand. Empty cells repeat token 0, and no real token sees them."""

    def __init__(
        self,
        xp: Backend,
        shape_pgt: tuple[int, int, int],
        cells: Sequence[int],
        prompt_lengths: Sequence[int],
    ) -> None:
        self.shape, self.cells, self.prompt_lengths = shape_pgt, cells, prompt_lengths
        self._xp = xp
        self._cells = self._sources = None
        if len(cells) < math.prod(shape_pgt):
            sources = np.zeros(math.prod(shape_pgt))
            sources[list(cells)] = range(len(cells))
            self._cells, self._sources = indices(xp, cells), indices(xp, sources)
        self._can_thin = self._cells is not None and shape_pgt[0] == 1 and shape_pgt[2] > 1
        self._masks: dict[str, Array] = {}

    def spread(self, x_n: Array) -> Array:
        filled = x_n if self._sources is None else self._xp.take(x_n, self._sources)
        return filled.reshape(*self.shape, *x_n.shape[1:])

    def pack(self, x_pgt: Array) -> Array:
        flat = x_pgt.reshape(math.prod(self.shape), -1)
        return flat if self._cells is None else self._xp.take(flat, self._cells)

    def thin(self, x_phgqd: Array) -> Array:
        """As (p, h, query, d). The completions of a lone prompt leave their empty cells out."""
        (p, h, *_, d), (_, g, t) = x_phgqd.shape, self.shape
        if self._can_thin:
            x_phgqd = self._xp.take(x_phgqd.reshape(h, g * t, -1), self._cells, 1)
        return x_phgqd.reshape(p, h, -1, d)

    def thicken(self, x_phqd: Array) -> Array:
        """The inverse of `thin`."""
        p, h, _, d = x_phqd.shape
        if self._can_thin:
            x_phqd = self._xp.take(x_phqd.reshape(h, len(self.cells), -1), self._sources, 1)
        return x_phqd.reshape(p, h, self.shape[1], -1, d)

    def hide_padding(self, scores_phql: Array) -> Array:
        if min(self.prompt_lengths) == scores_phql.shape[-1]:
            return scores_phql
        lengths = np.reshape(self.prompt_lengths, (-1, 1, 1, 1))
        return self._hide("padding", scores_phql, np.arange(scores_phql.shape[-1]) >= lengths)

    def hide_future(self, scores: Array) -> Array:
        """For scores whose last axes are (new position and query head, own position)."""
        new, (queries, keys) = self.shape[2], scores.shape[-2:]
        if new == 1:
            return scores
        position = np.arange(queries)[:, None] // (queries // new) + keys - new
        return self._hide("future", scores, np.arange(keys) > position)

    def _hide(self, name: str, scores: Array, hidden: Any) -> Array:
        if name not in self._masks:  # Made once, for all layers.
            mask = self._xp.asarray(np.where(hidden, _HIDDEN, 0.0))
            self._masks[name] = self._xp.astype(mask, self._xp.dtype(scores))
        return scores + self._masks[name]


class Mixer(Protocol):
    def prefill(self, x_nd: Array, rotate: Layer, length: int) -> tuple[Array, Params]:
        """One prompt: the output, and what its rows need of its first `length` tokens."""

    def extend(
        self, x_nd: Array, rotate: Layer, grid: Grid, shared: Params, own: Params
    ) -> tuple[Array, Params]:
        """New tokens of the rows: the output, and the rows' `own` memory with them in it."""

    def advance(self, x_nd: Array, rotate: Layer, spans: Sequence[Span]) -> Array:
        """New tokens of unrelated sequences, which are written to their histories."""


class Attention:
    """Queries meet the prompt's keys and their row's own keys in two products, under one
    softmax. So the prompt's cache exists once, and its gradient adds up by itself."""

    def __init__(
        self, network: ModelBackend, xp: Backend, path: str, family: Family, head_features: int
    ) -> None:
        self._network = network
        self._xp = xp
        self._path = path
        self._family = family
        self._features = head_features

    def prefill(self, x_nd: Array, rotate: Layer, length: int) -> tuple[Array, Params]:
        xp = self._xp
        q, k, v = (xp.transpose(y_nhd, (1, 0, 2))[None] for y_nhd in self._project(x_nd, rotate))
        mixed_nhd = xp.transpose(self._network.causal_attention(q, k, v)[0], (1, 0, 2))
        output = self._part(self._family.out)(mixed_nhd.reshape(x_nd.shape[0], -1))
        return output, {"keys": k, "values": v}

    def extend(
        self, x_nd: Array, rotate: Layer, grid: Grid, shared: Params, own: Params
    ) -> tuple[Array, Params]:
        xp, (p, g, t), d = self._xp, grid.shape, self._features
        h = shared["keys"].shape[1]
        q_nhd, k_nhd, v_nhd = self._project(x_nd, rotate)
        q, k, v = (  # Each (p, h, g, t * r, d), with r = 1 for keys and values.
            xp.transpose(grid.spread(y.reshape(y.shape[0], h, -1)), (0, 3, 1, 2, 4)).reshape(
                p, h, g, -1, d
            )
            for y in (q_nhd * d**-0.5, k_nhd, v_nhd)
        )
        if own:
            k, v = xp.concat([own["keys"], k], 3), xp.concat([own["values"], v], 3)

        on_prompt = grid.hide_padding(grid.thin(q) @ xp.transpose(shared["keys"], (0, 1, 3, 2)))
        on_own = grid.thin(grid.hide_future(q @ xp.transpose(k, (0, 1, 2, 4, 3))))
        on_prompt, on_own = xp.joint_softmax(on_prompt, on_own)
        mixed = grid.thicken(on_prompt @ shared["values"]) + grid.thicken(on_own) @ v

        mixed_pgthd = xp.transpose(mixed.reshape(p, h, g, t, -1), (0, 2, 3, 1, 4))
        return self._part(self._family.out)(grid.pack(mixed_pgthd)), {"keys": k, "values": v}

    def advance(self, x_nd: Array, rotate: Layer, spans: Sequence[Span]) -> Array:
        """One sequence at a time, so that no cache is padded or copied."""
        xp, (q_nhd, k_nhd, v_nhd) = self._xp, self._project(x_nd, rotate)
        q, kv = (xp.transpose(y, (1, 0, 2))[None] for y in (q_nhd, xp.concat([k_nhd, v_nhd], 1)))
        h, mixed = k_nhd.shape[1], []
        for span in spans:
            held = span.history.write(self._path, kv[:, :, span.rows], span.start)
            keys, values = held[:, :h, : span.end], held[:, h:, : span.end]
            mixed.append(self._network.causal_attention(q[:, :, span.rows], keys, values))
        mixed_nhd = xp.transpose(xp.concat(mixed, 2)[0], (1, 0, 2))
        return self._part(self._family.out)(mixed_nhd.reshape(x_nd.shape[0], -1))

    def _project(self, x_nd: Array, rotate: Layer) -> tuple[Array, Array, Array]:
        parts = [self._part(name)(x_nd) for name in self._family.qkv]
        if len(parts) == 1:
            width = x_nd.shape[1]
            parts = [parts[0][:, i * width : (i + 1) * width] for i in range(3)]
        q, k, v = (y.reshape(x_nd.shape[0], -1, self._features) for y in parts)
        if norms := self._family.qk_norms:
            q, k = self._part(norms[0])(q), self._part(norms[1])(k)
        return rotate(q), rotate(k), v

    def _part(self, name: str) -> Layer:
        return self._network.module(f"{self._path}.{name}")


class ShortConvolution:
    """LFM2's gated causal convolution. All it remembers is its last few inputs."""

    def __init__(self, network: ModelBackend, xp: Backend, path: str) -> None:
        self._network = network
        self._xp = xp
        self._path = path

    def prefill(self, x_nd: Array, rotate: Layer, length: int) -> tuple[Array, Params]:
        n = x_nd.shape[0]
        output, inputs_pgtd = self._convolve(x_nd, Grid(self._xp, (1, 1, n), range(n), [0]), None)
        window = inputs_pgtd.shape[2] - n
        return output, {"window": inputs_pgtd[:, :, length : length + window]}

    def extend(
        self, x_nd: Array, rotate: Layer, grid: Grid, shared: Params, own: Params
    ) -> tuple[Array, Params]:
        output, inputs_pgtd = self._convolve(x_nd, grid, (own or shared)["window"])
        return output, {"window": inputs_pgtd[:, :, grid.shape[2] :]}

    def advance(self, x_nd: Array, rotate: Layer, spans: Sequence[Span]) -> Array:
        """The history keeps every input, so that a sequence can go on from any position."""
        xp, (inputs_nd, gate_nd), mixed = self._xp, self._open(x_nd), []
        kernel_d1w = self._kernel()
        for span in spans:
            held = span.history.write(self._path, inputs_nd[None, None, span.rows], span.start)
            first = span.start - (kernel_d1w.shape[2] - 1)
            before = xp.zeros((1, 1, max(0, -first), x_nd.shape[1]), xp.dtype(x_nd))
            inputs = xp.concat([before, held[:, :, max(0, first) : span.end]], 2)
            mixed.append(_slide(kernel_d1w, inputs)[0, 0])
        return self._close(xp.concat(mixed), gate_nd)

    def _convolve(self, x_nd: Array, grid: Grid, window: Array | None) -> tuple[Array, Array]:
        xp, (p, g, _), kernel_d1w = self._xp, grid.shape, self._kernel()
        inputs_nd, gate_nd = self._open(x_nd)
        before = xp.zeros((p, g, kernel_d1w.shape[2] - 1, x_nd.shape[1]), xp.dtype(x_nd))
        before = before if window is None else before + window  # Widens a prompt's to its rows.
        inputs = xp.concat([before, grid.spread(inputs_nd)], 2)
        return self._close(grid.pack(_slide(kernel_d1w, inputs)), gate_nd), inputs

    def _kernel(self) -> Array:
        return self._network.weight(f"{self._path}.conv.weight")

    def _open(self, x_nd: Array) -> tuple[Array, Array]:
        gates, d = self._network.module(f"{self._path}.in_proj")(x_nd), x_nd.shape[1]
        return gates[:, :d] * gates[:, 2 * d :], gates[:, d : 2 * d]

    def _close(self, mixed_nd: Array, gate_nd: Array) -> Array:
        if (bias := self._network.weight(f"{self._path}.conv.bias")) is not None:
            mixed_nd = mixed_nd + bias
        return self._network.module(f"{self._path}.out_proj")(gate_nd * mixed_nd)


def _slide(kernel_d1w: Array, inputs_pgtd: Array) -> Array:
    taps = kernel_d1w.shape[2]
    t = inputs_pgtd.shape[2] - taps + 1
    return sum(inputs_pgtd[:, :, i : i + t] * kernel_d1w[:, 0, i] for i in range(taps))
