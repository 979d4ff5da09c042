import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from mlxcluster.arrays import NUMPY
from mlxcluster.arrays.random import Stream
from mlxcluster.inference.sampling import Filter, draw

ROWS = 6000
# Likely tokens in three blocks, the last of which is short.
LIKELY = [3, 200, 256, 300, 599]
LOGITS = np.full(600, -5.0, "float32")
LOGITS[LIKELY] = [2.0, 1.0, 0.0, 1.5, 0.5]


def draws(xp, logits, **options):
    rows = xp.asarray(np.broadcast_to(logits, (ROWS, logits.shape[-1])).copy())
    return xp.to_host(draw(xp, rows, [Stream(row) for row in range(ROWS)], Filter(**options)))


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (1.0, 0.7), (1.0, 1e-9)]
)
def test_tokens_follow_the_distribution_that_transformers_samples(xp, temperature, top_p):
    scores = TopPLogitsWarper(top_p)(None, torch.tensor(LOGITS[None]) / temperature)
    expected = scores.softmax(-1)[0].numpy()
    found = (
        np.bincount(draws(xp, LOGITS, temperature=temperature, top_p=top_p), minlength=600) / ROWS
    )
    assert not found[expected == 0].any()
    standard_errors = np.sqrt(expected * (1 - expected) / ROWS)
    assert (abs(found - expected) <= 4 * standard_errors)[LIKELY].all()


def test_rounding_in_the_logits_almost_never_changes_a_token(xp):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=2000).astype("float32") * 2
    rounded = logits + rng.normal(size=(ROWS, 2000)).astype("float32") * 1e-4
    assert np.sum(draws(xp, rounded) != draws(NUMPY, logits)) <= 3
