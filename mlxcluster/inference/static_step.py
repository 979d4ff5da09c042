"""A decoding step whose shapes stay the same, so that CUDA can replay it as a graph.

It runs a token for every row of a block. A row whose sequence has ended takes another's token, and
writes it past its own end.
"""

import numpy as np

from mlxcluster.arrays import Array, indices, take_rows
from mlxcluster.inference.decoder import Decoder
from mlxcluster.inference.row_attention import Decoding, RowAttention
from mlxcluster.inference.row_cache import Block, RowCache

# Recording a graph costs about three steps, which a batch that keeps changing would not repay.
STEPS_BEFORE_A_GRAPH = 4


class StaticStep:
    def __init__(self, decoder: Decoder, cache: RowCache, block: Block, rows: list[int]) -> None:
        """`rows` are those of the batch's tokens, which the cache counts already."""
        self._decoder, self._cache, self._block, self._rows = decoder, cache, block, rows
        self.sources_b = np.zeros(len(block.owners), int)  # Which of those tokens each row takes.
        self.sources_b[rows] = range(len(rows))
        self._positions_b = block.lengths_b.copy()
        self._positions_b[rows] -= 1

    def run(self, tokens_n: Array, x_nd: Array | None, *, may_replay: bool) -> Array:
        """The output for each token. A graph keeps the LoRA that it was recorded with."""
        xp, block = self._decoder.xp, self._block
        inputs = [indices(xp, self._positions_b)]
        inputs += [take_rows(xp, x, self.sources_b) for x in (tokens_n, x_nd) if x is not None]
        if may_replay:
            block.steps += 1
            if block.steps == STEPS_BEFORE_A_GRAPH:
                assert xp.capture
                block.replay = xp.capture(self._forward, inputs)
                self._cache.static = block.replay is not None
        forward = block.replay if may_replay and block.replay else self._forward
        return take_rows(xp, forward(*inputs), self._rows)

    def _forward(self, positions_b: Array, tokens_b: Array, x_bd: Array | None = None) -> Array:
        xp = self._decoder.xp
        attention = RowAttention(xp, [Decoding(xp, self._block, positions_b)])
        return self._decoder.run(tokens_b[:, None], positions_b, x_bd, attention, None)[0]
