"""Estimate pi in eight pieces, wherever there is a free core.

python scripts/examples/jobs/pi_numpy.py
"""

import numpy as np

import mlxcluster

POINTS = 200_000


@mlxcluster.remote
def hits(seed: int) -> int:
    points = np.random.default_rng(seed).random((POINTS, 2))
    return int((np.square(points).sum(axis=1) < 1).sum())


counts = hits.map(range(8))
print(f"pi is about {4 * sum(counts) / (8 * POINTS):.3f}")
print("A future, and a plain call here:", hits.submit(0).result(), hits(0))
