"""From the last block's output to the log-probabilities of the trained tokens.

Logits are the largest arrays of a pass, so they are made only where a token is trained, and for a
chunk of those at a time.
"""

from collections.abc import Iterator

from mlxcluster.arrays import Array, Host, indices
from mlxcluster.collectives.schedules import split
from mlxcluster.lm.datum import Rows
from mlxcluster.lm.stage import Stage

CHUNK_TOKENS = 128


class Head:
    def __init__(self, stage: Stage, temperature: float = 1.0, *, trains: bool = False) -> None:
        """`trains` says whether its own weights need a gradient."""
        self._stage, self._xp = stage, stage.xp
        self._temperature, self._trains = temperature, trains

    def score(self, hidden_nd: Array, rows: Rows) -> Array:
        """With no gradient."""
        hidden_nd, parts = self._predicting(hidden_nd, rows), []
        for chunk, targets in _chunks(rows.targets):
            parts.append(self._log_probs(hidden_nd[chunk], targets))
            self._xp.eval(parts[-1])
        return self._xp.concat(parts)

    def differentiable(self, hidden_nd: Array, rows: Rows) -> Array:
        """A token's log-probability depends on its own hidden state alone. So under a frozen head,
        each chunk's gradient is taken at once and its logits are let go, at no further cost."""
        xp, hidden_nd = self._xp, self._predicting(hidden_nd, rows)
        if self._trains or not self._stage.can_cut:
            return self._log_probs(hidden_nd, rows.targets)
        fixed_nd, values, gradients = xp.stop_gradient(hidden_nd), [], list[Array]()
        for chunk, targets in _chunks(rows.targets):
            # Adding 0 makes lazy MLX finish one chunk before it starts the next.
            chunk_nd = fixed_nd[chunk] + (0 * gradients[-1][:1, :1] if gradients else 0)
            [value], [gradient] = xp.vjp(
                lambda x_nd, targets=targets: [self._log_probs(x_nd, targets)],
                [chunk_nd],
                [xp.zeros([len(targets)]) + 1],
            )
            values.append(xp.stop_gradient(value))
            gradients.append(xp.stop_gradient(gradient))
        # This adds nothing to the values, and gives them those gradients.
        linear_nd = xp.astype((hidden_nd - fixed_nd) * xp.concat(gradients), "float32")
        return xp.concat(values) + xp.sum(linear_nd, 1)

    def _predicting(self, hidden_nd: Array, rows: Rows) -> Array:
        if len(kept := rows.predicting) == hidden_nd.shape[0]:
            return hidden_nd
        return self._xp.take(hidden_nd, indices(self._xp, kept))

    def _log_probs(self, hidden_nd: Array, targets: Host) -> Array:
        logits_nv = self._xp.astype(self._stage.logits(hidden_nd), "float32")
        if self._temperature != 1:
            logits_nv = logits_nv / self._temperature
        return self._xp.log_softmax_at(logits_nv, indices(self._xp, targets[:, None]))


def _chunks(targets: Host) -> Iterator[tuple[slice, Host]]:
    for chunk in split(len(targets), -(-len(targets) // CHUNK_TOKENS)):
        yield chunk, targets[chunk]
