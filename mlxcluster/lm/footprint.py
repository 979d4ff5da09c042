"""An estimate of the memory that a pass over a language model takes, from its `Sizes`."""

import math

from mlxcluster.arrays import Params
from mlxcluster.inference.attention import MOST_QUERIES
from mlxcluster.inference.generate import PREFILL_TOKENS
from mlxcluster.lm.head import CHUNK_TOKENS
from mlxcluster.lm.sizes import measure
from mlxcluster.lm.stage import Stage
from mlxcluster.lm.weight_mapping import block_of

# What the backward pass keeps for each attention score. A little above both backends on a CPU.
_PER_SCORE = 3
_COPIES_OF_LOGITS = 5
# In float32: weights and two moments before and after an update, a gradient and its running sum.
BYTES_PER_TRAINABLE = 4 * 8


class Footprint:
    """All in bytes."""

    def __init__(self, stage: Stage, params: Params) -> None:
        self._sizes = sizes = measure(stage.source, stage.dtype)
        self._caching, self._item = stage.caching, 4 if stage.dtype == "float32" else 2
        lowest = min(block_of(name) or 0 for name in params)
        self._trained = [unit for unit in sizes.units if unit.blocks.stop > lowest]
        self._token_bytes = sum(unit.token_bytes for unit in sizes.units)
        self._sequence_bytes = sum(unit.sequence_bytes for unit in sizes.units)
        self._logits = 4 * _COPIES_OF_LOGITS * (stage.source.vocabulary_size or 0)
        self._chunks_logits = stage.can_cut and all(block_of(x) is not None for x in params)
        self.weights = sizes.weight_bytes
        self.training = BYTES_PER_TRAINABLE * sum(math.prod(x.shape) for x in params.values())

    def learning(self, prompt: int, rows: int, length: int, recomputes: bool) -> float:
        """For so many completions of up to that length."""
        whole, copies = prompt + length, 1 if self._caching.uses_slots else rows
        tokens = rows * whole if self._caching.rereads_to_train else prompt + rows * length
        queries = min(prompt, MOST_QUERIES) / 2 if self._caching.uses_slots else prompt
        scores = _PER_SCORE * self._sizes.heads * (prompt * queries + rows * length * whole)
        each = [unit.activations * tokens + len(unit.blocks) * scores for unit in self._trained]
        # One more block's worth is under way in the backward pass.
        held = max(each) + (max(each) if recomputes else sum(each))
        held += len(self._sizes.units) * tokens * self._sizes.width
        cache = self._token_bytes * (copies * prompt + rows * length) + rows * self._sequence_bytes
        predicted = min(rows * length, CHUNK_TOKENS) if self._chunks_logits else rows * length
        return self._item * held + cache + self._logits * predicted

    def sampling(self, prompts: int, prompt: int, rows: int, length: int) -> float:
        """The cache exists twice while it grows, and a chunk is prefilled a block at a time."""
        tokens = (prompts if self._caching.uses_slots else rows) * prompt + rows * length
        cache = self._token_bytes * tokens + self._sequence_bytes * rows
        block = max(unit.activations / len(unit.blocks) for unit in self._sizes.units)
        chunk = min(prompts * prompt, PREFILL_TOKENS)
        prefill = chunk * (block + _PER_SCORE * self._sizes.heads * prompt / 2)
        return 2 * cache + self._item * prefill + self._logits * rows
