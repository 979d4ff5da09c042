"""Pipeline parallelism: `mp` with several micro-batches under way, so that all ranks work at once.

The schedule is one forward, one backward (1F1B), with a flush at each step (Narayanan et al.,
2021). Of m micro-batches on n ranks, a rank idles for (n-1)/(m+n-1) of a step, and holds the
inputs of at most n.
"""

from collections.abc import Iterator

from mlxcluster.algorithms.mp import ModelParallel, Move


class Pipeline(ModelParallel):
    def schedule(self, micro_batches: int) -> Iterator[Move]:
        return one_forward_one_backward(self.group.rank, self.group.size, micro_batches)


def one_forward_one_backward(rank: int, size: int, micro_batches: int) -> Iterator[Move]:
    lead = size - 1 - rank  # Warm-up: one forward pass for each later stage.
    for i in range(micro_batches + lead):
        if i < micro_batches:
            yield "forward", i
        if i >= lead:
            yield "backward", i - lead
