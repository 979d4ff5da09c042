"""An estimate of the memory that a pass over a language model takes, from the model's shapes."""

import math
from collections import Counter

from mlxcluster.arrays import Params
from mlxcluster.lm import sizes
from mlxcluster.lm.adapters import place
from mlxcluster.lm.backend import adaptable
from mlxcluster.lm.model import LanguageModel
from mlxcluster.lm.predictor import CHUNK_TOKENS
from mlxcluster.lm.source import ModelSource

# What the backward pass keeps for each feature that enters or leaves a linear layer, and for each
# attention score. Set a little above what both backends take on a CPU.
_PER_FEATURE, _PER_SCORE = 1.75, 3
# MLX, and torch on a CPU, hold no more of a prompt's scores than those of so many queries.
_SCORED_QUERIES = 512
_COPIES_OF_LOGITS = 5
# Weights and two moments, before and after an update, and a gradient with its running sum.
_COPIES_OF_TRAINABLE = 8


class Footprint:
    """All in bytes."""

    def __init__(
        self, model: LanguageModel, source: ModelSource, dtype: str, params: Params
    ) -> None:
        config = source.config.get("text_config") or source.config
        linears = adaptable(model.predictor.network)
        features: Counter[int] = Counter()
        for path, (inputs, outputs) in linears.items():
            features[place(path)[0]] += inputs + outputs
        trained = {
            place(p)[0] for p in linears if {f"{p}.weight", f"{p}.lora_A.weight"} & {*params}
        }
        self._blocks, self._trained_blocks = len(features), len(trained)
        self._features = max(features.values(), default=0)
        self._width = config.get("hidden_size") or config.get("n_embd") or 0
        self._heads = config.get("num_attention_heads") or config.get("n_head") or 0
        shared_heads = config.get("num_key_value_heads") or self._heads
        self._cached = 2 * self._width * (shared_heads / self._heads if self._heads else 1)
        self._item = 4 if dtype == "float32" else 2
        self._logits = 4 * _COPIES_OF_LOGITS * config.get("vocab_size", 0)
        self._shares_prompts, self._chunks = model.shares_prompts, model.chunks_logits
        is_sparing = model.xp.name == "mlx" or model.xp.device == "cpu"
        self._queries = _SCORED_QUERIES if is_sparing else math.inf
        self._source, self._dtype = source, dtype
        self.training = 4 * _COPIES_OF_TRAINABLE * sum(math.prod(x.shape) for x in params.values())

    @property
    def weights(self) -> float:
        if not self._shares_prompts:  # A guess, for a model whose config may say anything.
            return self._item / 2 * sum(path.stat().st_size for path in self._source.weight_files)
        found = sizes.measure(self._source, self._dtype)
        return found.ends_bytes + sum(found.block_bytes)

    def learning(self, prompt: int, rows: int, length: int, recomputes: bool) -> float:
        """For so many completions of up to that length."""
        whole = prompt + length
        if self._shares_prompts:
            tokens = prompt + rows * length
            scores = prompt * min(prompt, self._queries) / 2 + rows * length * whole
            predicted = min(rows * length, CHUNK_TOKENS) if self._chunks else rows * length
        else:
            tokens = predicted = rows * whole
            scores = rows * whole**2
        block = _PER_FEATURE * self._features * tokens + _PER_SCORE * self._heads * scores
        # One more block's worth is under way in the backward pass.
        held = block * (1 + (1 if recomputes else self._trained_blocks))
        held += self._blocks * tokens * (self._width + self._cached)
        return self._item * held + self._logits * predicted

    def sampling(self, prompts: int, prompt: int, rows: int, length: int) -> float:
        """The cache exists twice while it grows, and a prompt passes a block at a time."""
        readers = 1 if self._shares_prompts else rows
        tokens = (prompts if self._shares_prompts else rows) * prompt + rows * length
        reading = readers * prompt * (self._features + _PER_SCORE * self._heads * prompt / 2)
        return (
            self._item * (2 * self._blocks * self._cached * tokens + reading) + self._logits * rows
        )
