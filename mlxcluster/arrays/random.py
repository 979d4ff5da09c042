"""Random streams keyed by the work, so that they depend on neither the rank nor the framework.

A stream is named by a key such as `(seed, "sample", step, example, generation)`, and is the
same on every machine. Only PCG64's raw output is used: NumPy keeps that fixed across
releases, which it does not promise for `Generator`'s distributions.
"""

import hashlib
import json
import math
from typing import TypeAlias

import numpy as np

from mlxcluster.arrays.protocol import Host

Key: TypeAlias = tuple[int | str, ...]


class Stream:
    def __init__(self, *key: int | str) -> None:
        digest = hashlib.sha256(json.dumps(key).encode()).digest()
        self._bits = np.random.PCG64(int.from_bytes(digest, "big"))

    def uniform(self, *shape: int) -> Host:
        """float64, strictly between 0 and 1."""
        top_bits = self._bits.random_raw(math.prod(shape)) >> np.uint64(12)
        return ((top_bits + 0.5) / 2.0**52).reshape(shape)

    def gumbel(self, *shape: int) -> Host:
        return -np.log(-np.log(self.uniform(*shape)))

    def permutation(self, n: int) -> Host:
        return np.argsort(self.uniform(n), kind="stable")
