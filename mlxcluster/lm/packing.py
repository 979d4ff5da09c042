"""A micro-batch as a few arrays, whose shapes say little of its rows' lengths.

Where a model allows it, the tokens of a shared prefix and of all rows lie end to end, so the linear
layers compute no row's padding. Only attention gathers them into a rectangle, for one fused call.
Other models take the rectangle throughout.

A compiled function is traced again for each set of shapes, so sizes can be rounded up to buckets.
Padding repeats real tokens. No real token attends to it, and it predicts nothing.

Axes: n token, b row, t position in a row, s key, p predicted token, h head, d feature.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.arrays.protocol import CAUSAL
from mlxcluster.inference.attention import HIDDEN, MOST_QUERIES
from mlxcluster.lm.datum import Rows
from mlxcluster.lm.head import CHUNK_TOKENS

_LEAST_TOKENS = 64
_NEVER = 1 << 30  # The position of a key that is padding.


def bucket(size: int, least: int = _LEAST_TOKENS) -> int:
    """Rounded up to a power of two, or to one and a half times one."""
    power = _power_of_two(size)
    return max(least, power * 3 // 4 if 4 * size <= 3 * power else power)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def pack(
    prefix: Sequence[int], rows: Rows, *, end_to_end: bool, bucketed: bool, context: int | None
) -> dict[str, Host]:
    """Only tokens that lie `end_to_end` can have a prefix. No row is padded past the `context`."""

    def padded(x: Host, size: int | None = None) -> Host:
        return np.pad(x, (0, (size or bucket(len(x))) - len(x)), "edge") if bucketed else x

    shared, lengths = len(prefix), np.array([len(row) for row in rows.inputs])
    tokens_n, longest = np.concatenate([prefix, *rows.inputs]), int(lengths.max())
    width = min(bucket(longest), max(context or _NEVER, longest)) if bucketed else longest
    height, steps_t = bucket(len(lengths), 1), np.arange(width)
    ends_b1 = padded(shared + np.cumsum(lengths), height)[:, None]
    # The token in each cell of the rectangle, and the cell of each row's token.
    cells_bt = np.minimum(ends_b1 - padded(lengths, height)[:, None] + steps_t, ends_b1 - 1)
    places = np.flatnonzero(steps_t < lengths[:, None])
    if end_to_end:
        prefix_t = padded(np.arange(shared)) if shared else np.arange(0)
        predicting = shared + rows.predicting
        arrays = {
            "tokens_bt": padded(tokens_n)[:, None],
            "positions_n": padded(np.r_[:shared, shared + places % width]),
            "queries_bt": cells_bt,
            "places_n": padded(np.r_[:shared, len(prefix_t) + places]),
        }
    else:
        arrays, predicting = {"tokens_bt": tokens_n[cells_bt]}, places[rows.predicting]
    if shared:
        is_real_t = np.arange(len(prefix_t)) < shared
        arrays["key_positions_s"] = np.r_[np.where(is_real_t, prefix_t, _NEVER), shared + steps_t]
        arrays["prefix_bt"] = prefix_t[None]
        arrays["keys_bs"] = np.hstack([np.tile(prefix_t, (len(cells_bt), 1)), cells_bt])
    predicted = min(_power_of_two(max(len(predicting), CHUNK_TOKENS)), arrays["tokens_bt"].size)
    arrays["predicting_p"] = padded(predicting, predicted)
    arrays["targets_p"] = padded(rows.targets, predicted)
    return {name: x.astype(np.int32) for name, x in arrays.items()}


class PackedAttention:
    """The `Attend` of a micro-batch that `pack` made."""

    def __init__(self, xp: Backend, batch: Params) -> None:
        self._xp, self._batch = xp, batch
        self._masks: dict[tuple[int, int, int | None], Array] = {}

    def __call__(
        self,
        q_bhtd: Array,
        k_bhtd: Array,
        v_bhtd: Array,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array:
        xp, batch = self._xp, self._batch

        def attend(q: Array, k: Array, v: Array) -> Array:
            mask = self._mask(q.shape[2], k.shape[2], window, xp.dtype(q))
            return xp.transpose(xp.attention(q, k, v, mask, scale, sinks), (0, 2, 1, 3))

        def attend_among(queries_bt: Array, keys_bs: Array) -> Array:
            q = self._gather(q_bhtd, queries_bt)
            mixed = attend(q, self._gather(k_bhtd, keys_bs), self._gather(v_bhtd, keys_bs))
            return mixed.reshape(-1, 1, *mixed.shape[2:])

        if "queries_bt" not in batch:
            return attend(q_bhtd, k_bhtd, v_bhtd)
        mixed = attend_among(batch["queries_bt"], batch.get("keys_bs", batch["queries_bt"]))
        if "prefix_bt" in batch:
            mixed = xp.concat([attend_among(batch["prefix_bt"], batch["prefix_bt"]), mixed])
        return xp.take(mixed, batch["places_n"])

    def _gather(self, x_nh1d: Array, cells_bt: Array) -> Array:
        _, heads, _, features = x_nh1d.shape
        taken = self._xp.take(x_nh1d, cells_bt.reshape(-1))
        return self._xp.transpose(taken.reshape(*cells_bt.shape, heads, features), (0, 2, 1, 3))

    def _mask(self, queries: int, keys: int, window: int | None, dtype: str) -> Any:
        """One for all rows and layers. There are more keys than queries only after a prefix."""
        # MLX would make a causal mask anew in each layer. Long rows gain more by what it skips.
        is_causal = keys == queries <= (window or keys)
        if is_causal and (not self._xp.compile or keys > MOST_QUERIES):
            return CAUSAL
        if (key := (queries, keys, window)) not in self._masks:
            xp = self._xp
            positions_s = xp.arange(keys) if keys == queries else self._batch["key_positions_s"]
            age_ts = positions_s[-queries:, None] - positions_s
            is_seen_ts = (age_ts >= 0) & (age_ts < (window or _NEVER))
            self._masks[key] = xp.where(is_seen_ts, xp.zeros([1], dtype), HIDDEN)
        return self._masks[key]
