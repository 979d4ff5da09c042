"""The gated delta rule of linear attention, in chunks (Yang et al., 2024, arXiv:2412.06464).

Each head has a state S of (value, key) features. A token decays it, corrects it and reads it:

    S = S * decay
    S = S + outer(u, k), with u = beta * (v - S @ k)
    y = S @ q

Differentiating that loop keeps several states for each token. Within a chunk, all u solve one
triangular system, so a chunk is an affine map of the state. Those maps are made for all chunks at
once, and only applying them is a loop.

It departs from the paper in two ways. The system is inverted by matrix products, since Metal has no
triangular solve. And a decay is never a quotient of two others, which would overflow.
"""

import math

import numpy as np

from mlxcluster.arrays import Array, Backend

CHUNK = 64


class DeltaRule:
    """Shapes end in: b rows, t tokens, h heads, k and v features, c tokens of a chunk, l levels."""

    def __init__(self, xp: Backend, chunk: int = CHUNK) -> None:
        self.xp, self._chunk = xp, chunk
        i, j = np.indices((chunk, chunk))
        # Level l cuts a chunk into pairs of blocks of 2^l tokens. Two tokens lie in the two blocks
        # of a pair at exactly one level.
        level = np.arange((chunk - 1).bit_length())[:, None, None]
        paired = ((i ^ j) >> level == 1) & (j < i)
        middle = (i >> level | 1) << level  # Where the second block of a token's pair begins.
        to_middle = (j >= np.minimum(i + 1, middle)) & (j < np.maximum(i + 1, middle))
        masks = i == j, j <= i, j < i, paired, to_middle
        self._masks = [xp.asarray(mask.astype(np.float32)) for mask in masks]

    def __call__(
        self,
        q_bthk: Array,
        k_bthk: Array,
        v_bthv: Array,
        log_decay_bthk: Array,
        beta_bth1: Array,
        state_bhvk: Array,
    ) -> tuple[Array, Array]:
        """The output in the values' dtype, and the last state. The arithmetic is float32's.

        Neighbouring heads share queries and keys where there are fewer of those. The decay has one
        feature, or one for each of the keys'.
        """
        xp, (rows, tokens, key_heads, _) = self.xp, k_bthk.shape
        size = min(tokens, self._chunk)
        masks = [mask[..., :size, :size] for mask in self._masks]
        eye, causal, earlier = masks[:3]
        paired, to_middle = (mask[: (size - 1).bit_length()] for mask in masks[3:])
        inputs = q_bthk, k_bthk, v_bthv, log_decay_bthk, beta_bth1
        q, k, v, log_decay, beta = (self._in_chunks(x, size, key_heads) for x in inputs)

        # The products of queries and of keys with earlier keys, as those have decayed since.
        if log_decay.shape[-1] == 1:
            decay_cc = xp.exp((causal * self._t(log_decay)) @ earlier) * causal
            qk, kk = (q @ self._t(k)) * decay_cc, (k @ self._t(k)) * decay_cc
        else:
            # Both tokens decay to the middle of their pair of blocks, which lies between them.
            decay_lck = xp.exp(to_middle @ log_decay[..., None, :, :])
            q_lck, k_lck = q[..., None, :, :] * decay_lck, k[..., None, :, :] * decay_lck
            qk, kk = (xp.sum((x @ self._t(k_lck)) * paired, -3) for x in (q_lck, k_lck))
            qk = qk + eye * xp.sum(q * k, -1)[..., None]
        since_start = xp.exp(causal @ log_decay)
        k_at_end = k * xp.exp(self._t(earlier) @ log_decay)

        # From the state S before a chunk, its corrections are u - w @ S.T.
        solve = self._inverse(kk * beta * earlier, eye, paired) * self._t(beta)
        u, w = solve @ v, solve @ (k * since_start)
        transitions = self._eye(k.shape[-1]) * since_start[..., -1:, :] - self._t(w) @ k_at_end
        additions = self._t(u) @ k_at_end

        states = [xp.astype(state_bhvk, "float32").reshape(additions.shape[1:])]
        for transition, addition in zip(*map(xp.unstack, (transitions, additions)), strict=True):
            states.append(states[-1] @ transition + addition)
        before = xp.concat(states[:-1]).reshape(additions.shape)

        y = qk @ u + (q * since_start - qk @ w) @ self._t(before)
        y = xp.transpose(xp.astype(y, xp.dtype(v_bthv)), (1, 0, 4, 2, 3, 5))
        y_bthv = y.reshape(rows, -1, *v_bthv.shape[2:])[:, :tokens]
        return y_bthv, states[-1].reshape(state_bhvk.shape)

    def _in_chunks(self, x_bthd: Array, size: int, key_heads: int) -> Array:
        """As (chunk, row, key head, head of that, token, feature). Padding leaves the state be."""
        xp, (rows, tokens, heads, features) = self.xp, x_bthd.shape
        if padding := -tokens % size:
            zeros = xp.zeros((rows, padding, heads, features), xp.dtype(x_bthd))
            x_bthd = xp.concat([x_bthd, zeros], 1)
        x = x_bthd.reshape(rows, -1, size, key_heads, heads // key_heads, features)
        x = xp.transpose(x, (1, 0, 3, 4, 2, 5))
        # Flattening makes it contiguous once, or each product would.
        return xp.astype(x.reshape(math.prod(x.shape)), "float32").reshape(x.shape)

    def _inverse(self, lower_cc: Array, eye: Array, paired_lcc: Array) -> Array:
        """Of the identity plus a strictly lower triangle, by joining the inverses of blocks.

        Every partial result is a part of the answer. A power series takes as many products, but
        its terms reach 1e17 where keys are alike, and must then cancel.
        """
        fixed_cc, inverse = self.xp.stop_gradient(lower_cc), eye
        for level, paired in enumerate(paired_lcc):
            corner = fixed_cc * paired
            inverse = inverse - (inverse @ corner @ inverse if level else corner)
        # This subtracts 0, and gives the derivative of an inverse without going through the loop.
        return inverse - inverse @ (lower_cc - fixed_cc) @ inverse

    def _eye(self, size: int) -> Array:
        """Made on the device, since a copy to it would wait for all that is queued."""
        steps = self.xp.cumsum(self.xp.zeros([size]) + 1)
        return self.xp.astype(steps[:, None] == steps, "float32")

    def _t(self, x: Array) -> Array:
        *batch, rows, columns = range(len(x.shape))
        return self.xp.transpose(x, (*batch, columns, rows))
