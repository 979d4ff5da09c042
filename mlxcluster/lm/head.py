"""From the last block's output to the log-probabilities of the trained tokens.

Logits are the largest arrays of a pass, so they are made only where a token is trained, and for a
chunk of those at a time.
"""

from mlxcluster.arrays import Array, Params, indices
from mlxcluster.collectives.schedules import split
from mlxcluster.lm.datum import Loss, Rows
from mlxcluster.lm.stage import Stage

CHUNK_TOKENS = 128


def few_chunks(tokens: int) -> int:
    """The tokens in a chunk on a GPU, where each chunk costs some fifteen launches."""
    return max(CHUNK_TOKENS, -(-tokens // 4))


class Head:
    def __init__(
        self,
        stage: Stage,
        temperature: float = 1.0,
        *,
        trains: bool = False,
        chunk_tokens: int = CHUNK_TOKENS,
    ) -> None:
        """`trains` says whether its own weights need a gradient."""
        self._stage, self._xp = stage, stage.xp
        self._temperature, self._trains, self._chunk_tokens = temperature, trains, chunk_tokens

    def score(self, hidden_nd: Array, rows: Rows) -> Array:
        """With no gradient."""
        hidden_pd, targets_p = self.predicting(hidden_nd, rows)
        parts = []
        for chunk in self.chunks(len(targets_p)):
            parts.append(self.log_probs(hidden_pd[chunk], targets_p[chunk]))
            self._xp.eval(parts[-1])
        return self._xp.concat(parts)

    def loss(self, loss: Loss, hidden_nd: Array, rows: Rows) -> tuple[Params, Array]:
        """Its sums, and the log-probabilities."""
        log_probs_p = self.differentiable(*self.predicting(hidden_nd, rows))
        extras = {name: self._xp.asarray(x) for name, x in rows.extras.items()}
        return loss(log_probs_p, extras), log_probs_p

    def differentiable(self, hidden_pd: Array, targets_p: Array) -> Array:
        """A token's log-probability depends on its own hidden state alone. So under a frozen head,
        each chunk's gradient is taken at once and its logits are let go, at no further cost."""
        xp = self._xp
        if self._trains or not self._stage.can_cut:
            return self.log_probs(hidden_pd, targets_p)
        fixed_pd, values, gradients = xp.stop_gradient(hidden_pd), [], list[Array]()
        for chunk in self.chunks(len(targets_p)):
            # Adding 0 makes lazy MLX finish one chunk before it starts the next.
            chunk_pd = fixed_pd[chunk] + (0 * gradients[-1][:1, :1] if gradients else 0)
            [value], [gradient] = xp.vjp(
                lambda x_pd, chunk=chunk: [self.log_probs(x_pd, targets_p[chunk])],
                [chunk_pd],
                [xp.zeros([len(chunk_pd)]) + 1],
            )
            values.append(xp.stop_gradient(value))
            gradients.append(xp.stop_gradient(gradient))
        # This adds nothing to the values, and gives them those gradients.
        linear_pd = xp.astype((hidden_pd - fixed_pd) * xp.concat(gradients), "float32")
        return xp.concat(values) + xp.sum(linear_pd, 1)

    def predicting(self, hidden_nd: Array, rows: Rows) -> tuple[Array, Array]:
        """The hidden states that a trained token follows, and those tokens."""
        if len(kept := rows.predicting) < hidden_nd.shape[0]:
            hidden_nd = self._xp.take(hidden_nd, indices(self._xp, kept))
        return hidden_nd, indices(self._xp, rows.targets)

    def log_probs(self, hidden_pd: Array, targets_p: Array) -> Array:
        logits_pv = self._xp.astype(self._stage.logits(hidden_pd), "float32")
        if self._temperature != 1:
            logits_pv = logits_pv / self._temperature
        return self._xp.log_softmax_at(logits_pv, targets_p[:, None])

    def chunks(self, tokens: int) -> list[slice]:
        return split(tokens, -(-tokens // self._chunk_tokens))
