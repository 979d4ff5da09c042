"""The log-probabilities that clients ask for: the model's own, before any filter or bias."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlxcluster.arrays import NUMPY, Array, Host, indices
from mlxcluster.inference.batch import Piece
from mlxcluster.inference.requests import Score
from mlxcluster.inference.runner import Runner
from mlxcluster.inference.scheduler import Running

LOGIT_ROWS = 64  # So many exist at a time, however long a prompt is.
_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


def score(logits_v: Host, token: int, count: int) -> Score:
    logprobs = np.fmax(logits_v - NUMPY.logsumexp(logits_v), _LEAST_LOGPROB)
    best = np.argpartition(-logprobs, min(count, len(logprobs) - 1))[:count]
    likeliest = [(int(i), float(logprobs[i])) for i in best[np.argsort(-logprobs[best])]]
    return float(logprobs[token]), likeliest


def score_prompts(
    runner: Runner, pieces: Sequence[Piece], running: Mapping[int, Running], hidden_nd: Array
) -> Array:
    """Add to each prompt's scores. Of the batch's outputs, gives those that predict a new token."""
    end, predicting = 0, []
    for piece in pieces:
        start, end = end, end + piece.outputs
        if piece.scored and piece.sequence in running:
            _score_piece(runner, running[piece.sequence], hidden_nd[start : end - piece.predicts])
        if piece.predicts:
            predicting.append(end - 1)
    return runner.xp.take(hidden_nd, indices(runner.xp, predicting)) if predicting else None


def _score_piece(runner: Runner, running: Running, hidden_nd: Array) -> None:
    xp, scores = runner.xp, running.scores
    assert scores is not None
    for start in range(0, hidden_nd.shape[0], LOGIT_ROWS):
        logits_rv = runner.logits(hidden_nd[start : start + LOGIT_ROWS])
        for logits_v in xp.to_host(xp.astype(logits_rv, "float32")):
            following = running.tokens[len(scores) + 1]
            scores.append(score(logits_v, following, running.request.logprobs or 0))
