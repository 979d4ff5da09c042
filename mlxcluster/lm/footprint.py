"""The estimate of the memory that a language model takes, from its config and its files' headers.

The choice of a layout, a dry run, a rank's choice of its batches and a server's plan all use it.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from mlxcluster.inference.attention import MOST_QUERIES
from mlxcluster.inference.decoder import Caching
from mlxcluster.inference.generate import prefill_chunk
from mlxcluster.inference.prefix_cache import most_idle
from mlxcluster.inference.row_cache import decoding_capacity, most_held
from mlxcluster.lm import delta_rule
from mlxcluster.lm.head import CHUNK_TOKENS, few_chunks
from mlxcluster.lm.holding import Holding
from mlxcluster.lm.packing import bucket
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.sizes import Part, Sizes, measure
from mlxcluster.lm.source import ModelSource

# What the backward pass keeps for each attention score. A little above both backends on a CPU.
_PER_SCORE = 3
_COPIES_OF_LOGITS = 5
# MLX allocates so far ahead of its work, and those layers' keys exist twice when rows move.
_LAYERS_AHEAD = 10


# Where a scorer lives, unless its nodes are named.
BESIDE, ANYWHERE = "beside", "auto"


@dataclass(frozen=True)
class Scorer:
    """A second, frozen model that scores what the first samples."""

    source: ModelSource
    role: str  # As the user knows it: judge or teacher.
    place: str = BESIDE  # Or ANYWHERE, or ranks and hosts with commas between them.
    quantize_flag: str = ""


@dataclass(frozen=True, kw_only=True)
class Demand:
    """What a job asks of a model. A step has so many prompts, each continued by so many rows."""

    source: ModelSource
    prompts: int
    rows: int
    prompt_tokens: int
    row_tokens: int
    micro_batch: int  # The most rows in a backward pass, and prompts that are sampled at once.
    least_rows: int = 1  # In a backward pass, where the loss compares so many.
    samples: bool = True
    tuning: ModelSettings | None = None  # None if nothing is learned.
    keeps_reference: bool = False  # A copy of what trains, as it was at step 0.
    scorer: Scorer | None = None
    fixed: tuple[str, ...] = ()  # Flags that do not change it, and so are no remedy.
    quantize_flag: str = "--quantize"

    @property
    def only_scores(self) -> bool:
        return not (self.samples or self.tuning)

    def of_scorer(self) -> "Demand":
        """What the job asks of that model."""
        assert self.scorer
        source, flag = self.scorer.source, self.scorer.quantize_flag
        frozen = replace(self, samples=False, tuning=None, keeps_reference=False, scorer=None)
        return replace(frozen, source=source, quantize_flag=flag)


class Footprint:
    """Of the whole model, and through `of` of any part. A scorer is split in its proportions."""

    def __init__(self, demand: Demand, dtype: str) -> None:
        self.demand, self.sizes = demand, measure(demand.source, dtype)
        self.item_bytes = np.dtype(dtype).itemsize
        self.scorer = Footprint(demand.of_scorer(), dtype) if demand.scorer else None
        self.whole = Holding.whole(self.sizes)
        # How many weights train, by each unit's first block.
        tuning = demand.tuning
        adapted = self.sizes.lora_weights(tuning) if tuning and tuning.lora_rank else {}

        def trainable(part: Part) -> int:
            if self.trains_all:
                return sum(map(math.prod, part.shapes.values()))
            return sum(adapted.get(path, 0) for path in part.layers)

        self.trainable = {unit.blocks.start: trainable(unit) for unit in self.sizes.units}
        self.trainable_ends = trainable(self.sizes.ends)

    @property
    def trains_all(self) -> bool:
        return bool(self.demand.tuning and not self.demand.tuning.lora_rank)

    def of(
        self, holding: Holding, caching: Caching = Caching.PACKED, *, on_gpu: bool = False
    ) -> "StageFootprint":
        """`caching` is known only once a stage has loaded."""
        return StageFootprint(self, holding, caching, on_gpu)


class StageFootprint:
    """In bytes, but for `trainable` and `multiplied`, which count weights."""

    def __init__(self, model: Footprint, holding: Holding, caching: Caching, on_gpu: bool) -> None:
        self._on_gpu, self.in_one_pass = on_gpu, on_gpu and holding == model.whole
        sizes, units = model.sizes, holding.units(model.sizes)
        self._sizes, self._caching, self._item = sizes, caching, model.item_bytes
        self._units, self._trains_head = units, model.trains_all
        self._group_rows, self._width = model.demand.rows, sizes.width
        self._trained = [unit for unit in units if model.trainable[unit.blocks.start]]
        self._token_bytes = sum(unit.token_bytes for unit in units)
        self._sequence_bytes = sum(unit.sequence_bytes for unit in units)
        self._chunk_bytes = max((unit.chunk_bytes for unit in units), default=0)
        vocabulary = holding.ends * (model.demand.source.vocabulary_size or 0)
        self._logits = 4 * _COPIES_OF_LOGITS * vocabulary
        if model.trains_all:
            self.frozen = holding.copied_bytes(sizes)
        else:
            self.frozen = holding.weight_bytes(sizes)
        self.scorer: StageFootprint | None = None
        if model.scorer:
            self.scorer = model.scorer.of(holding.in_proportion(sizes, model.scorer.sizes))
            self.frozen += self.scorer.frozen
        self.trainable = sum(model.trainable[unit.blocks.start] for unit in units)
        self.trainable += holding.ends * model.trainable_ends
        self.frozen += 4 * self.trainable * model.demand.keeps_reference
        self.multiplied = sum(unit.multiplied for unit in units) + vocabulary * sizes.width

    def learning(
        self, prompt: int, rows: int, length: int, recomputes: bool, held: int = 1
    ) -> float:
        """While it holds so many micro-batches, each of `rows` completions of up to that length."""
        in_one_pass = self.in_one_pass and not recomputes
        if in_one_pass:
            prompt, rows, length = prompt and bucket(prompt), bucket(rows, 1), bucket(length)
        whole = prompt + length
        copies = 1 if self._caching.uses_slots and not in_one_pass else rows
        prompts = 1 + math.ceil((held - 1) / math.ceil(self._group_rows / rows))
        own = whole if self._caching.rereads_to_train else length
        # One pass keeps all scores of short rows, in float32.
        keeps_scores = in_one_pass and min(length * whole, prompt**2 or math.inf) <= MOST_QUERIES**2
        per_score = _PER_SCORE * 4 / self._item if keeps_scores else _PER_SCORE
        # Our attention keeps the scores of no more than one tile of a long sequence's queries.
        queries, own_queries = prompt, length
        if self._caching.uses_slots:
            queries, own_queries = min(prompt, MOST_QUERIES) // 2, min(length, MOST_QUERIES // 2)

        def activations(unit: Part, prompts: int, rows: int) -> float:
            scores = self._sizes.heads * (prompts * prompt * queries + rows * own_queries * whole)
            tokens = prompts * prompt + rows * own
            return (
                unit.activations * tokens + (len(unit.blocks) - unit.recurrent) * per_score * scores
            )

        # One more block's worth is under way in the backward pass.
        working = max((activations(unit, 1, rows) for unit in self._trained), default=0)
        if recomputes:
            kept = working + len(self._units) * (prompts * prompt + held * rows * own) * self._width
        else:
            kept = sum(activations(unit, prompts, held * rows) for unit in self._trained)
        cached = prompts * copies * prompt + held * rows * length
        cache = self._token_bytes * cached + held * rows * self._sequence_bytes
        chunk = few_chunks(rows * length) if in_one_pass else CHUNK_TOKENS
        keeps_logits = self._trains_head and not recomputes
        predicted = rows * length if keeps_logits else min(rows * length, chunk)
        chunks = max(self._in_chunks(prompt), rows * self._in_chunks(own))
        return self._item * (kept + working) + chunks + cache + self._logits * predicted

    def sampling(self, prompts: int, prompt: int, rows: int, length: int, stages: int = 1) -> float:
        """A chunk is prefilled a block at a time."""
        if self._on_gpu and self._caching.uses_slots:  # Each row has a copy of its prompt's keys.
            copied = _LAYERS_AHEAD / max(len(self._units), _LAYERS_AHEAD)
            tokens = prompts * prompt + (1 + copied) * rows * decoding_capacity(prompt + length)
        else:  # The cache exists twice while it grows.
            tokens = 2 * ((prompts if self._caching.uses_slots else rows) * prompt + rows * length)
        cache = self._token_bytes * tokens + 2 * self._sequence_bytes * rows
        chunk = prefill_chunk(prompts * prompt, stages)
        return cache + self._forward(chunk, prompt) + self._logits * rows

    def scoring(self, prompt: int, rows: int, length: int) -> float:
        """Log-probabilities of so many completions of one prompt, with no gradient."""
        copies = 1 if self._caching.uses_slots else rows
        cache = self._token_bytes * (copies * prompt + rows * length) + self._sequence_bytes * rows
        working = self._forward(max(prompt, rows * length), prompt + length)
        return cache + working + self._logits * min(rows * length, CHUNK_TOKENS)

    def _forward(self, tokens: int, context: int) -> float:
        """What one block at a time works in, with no gradient."""
        block = max((unit.activations / len(unit.blocks) for unit in self._units), default=0)
        scores = _PER_SCORE * self._sizes.heads * context / 2
        return self._item * tokens * (block + scores) + self._in_chunks(tokens)

    def _in_chunks(self, tokens: int) -> int:
        """What linear attention works in for a row, in one block at a time."""
        return self._chunk_bytes * math.ceil(tokens / delta_rule.CHUNK)


class ServingFootprint:
    """A server's weights, KV cache and recurrent states, without its activations."""

    def __init__(self, sizes: Sizes, cache_tokens: int, max_batch: int, *, on_gpu: bool) -> None:
        tokens = most_held(cache_tokens, max_batch) if on_gpu else cache_tokens
        states = max_batch + most_idle(max_batch)
        costs = (
            unit.weight_bytes + unit.token_bytes * tokens + unit.sequence_bytes * states
            for unit in sizes.units
        )
        self._sizes, self._totals = sizes, [0, *itertools.accumulate(costs)]

    def of(self, units: range, *, ends: bool) -> int:
        sizes, layers = self._sizes, self._totals[units.stop] - self._totals[units.start]
        return layers + (sizes.ends.weight_bytes if ends else bool(units) * sizes.copied_bytes)
