"""The result of a model's forward and backward passes over some data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.lm.datum import Datum, per_datum


class Gradient(NamedTuple):
    grads: Params  # Of this stage's tensors.
    sums: dict[str, float]  # The loss's, on the first stage.
    log_probs: list[Host]  # Of each datum's trained tokens.


class Launched(NamedTuple):
    """A gradient that the device may still be computing."""

    xp: Backend
    grads: Params
    reports: Sequence[Params]  # Each micro-batch's sums.
    log_probs: Sequence[Array]  # Of each micro-batch's trained tokens.
    data: Sequence[Datum]

    @property
    def sums(self) -> Params:
        first, *others = self.reports or [{}]
        return {name: sum((report[name] for report in others), x) for name, x in first.items()}

    def wait(self) -> Gradient:
        """All that the host needs comes in one transfer."""
        xp, sums = self.xp, self.sums
        parts = [xp.astype(x, "float32").reshape(-1) for x in (*sums.values(), *self.log_probs)]
        joined = xp.concat(parts or [xp.zeros([0])])
        xp.eval(self.grads, joined)
        totals, log_probs = np.split(xp.to_host(joined), [len(sums)])
        by_name = dict(zip(sums, totals.tolist(), strict=True))
        return Gradient(self.grads, by_name, per_datum([log_probs], self.data))
