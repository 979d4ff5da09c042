"""The gradient on a GPU that holds the whole model: each micro-batch is one compiled function.

Launching kernels and building their graph are what a small model's step costs there. So a shared
prefix goes through the model together with its rows, the trainable tensors come and go as flat
buffers, and nothing waits for a result. A pipeline, recomputed blocks and a prefix with several
micro-batches need passes apart, which `backward.py` has.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias, cast

import numpy as np

from mlxcluster.arrays import Array, Params
from mlxcluster.arrays.flat import Flat, Packing
from mlxcluster.inference.decoder import Caching
from mlxcluster.lm.datum import Datum, Loss, PrefixGroup, Rows
from mlxcluster.lm.gradient import Launched
from mlxcluster.lm.head import Head, few_chunks
from mlxcluster.lm.packing import PackedAttention, pack
from mlxcluster.lm.stage import Stage, unless_unsupported
from mlxcluster.lm.tuning import Tuning
from mlxcluster.lm.weight_mapping import block_of

# Most runs meet a dozen or two. Each holds a graph of a few megabytes.
KEPT_COMPILATIONS = 64

# From the buffers, a packed micro-batch and its extras: gradients, sums and log-probabilities.
Step: TypeAlias = Callable[[Params, Params, Params], tuple[Params, Params, Array]]


class OnePass:
    def __init__(self, stage: Stage, tuning: Tuning) -> None:
        self.xp, self._stage, self._tuning = stage.xp, stage, tuning
        self._trains_ends = any(block_of(name) is None for name in tuning.shapes)
        # LongRoPE would change with the padding.
        self._compile = None if stage.source.rope_switch else self.xp.compile
        self._compiled = functools.lru_cache(KEPT_COMPILATIONS)(self._compile_for)

    def takes(self, data: Sequence[Datum], groups: Iterable[PrefixGroup]) -> bool:
        """Whether no prefix would be computed twice, and no row would change the others' RoPE."""
        if any(self._stage.has_switched(len(datum.tokens) - 1) for datum in data):
            return False
        is_packed = self._stage.caching is Caching.PACKED
        return all(is_packed and len(parts) == 1 for prefix, parts in groups if prefix)

    def launch(
        self,
        params: Params,
        data: Sequence[Datum],
        groups: Iterable[PrefixGroup],
        loss: Loss,
        temperature: float,
    ) -> Launched:
        """`groups` are those of the data."""
        xp, flat = self.xp, Flat.of(self.xp, params)
        totals, reports, log_probs = None, [], []
        for prefix, micro_batches in groups:
            for rows in micro_batches:
                grads, sums, log_probs_p = self._micro_batch(flat, prefix, rows, loss, temperature)
                totals = totals.map(operator.add, grads) if totals else grads
                reports.append(sums)
                log_probs.append(log_probs_p[: len(rows.predicting)])
                # Or lazy MLX would start on all micro-batches at once.
                xp.launch(totals, sums, log_probs[-1])
        self._tuning.unbind()
        totals = totals or flat.map(lambda x: xp.zeros(x.shape))
        return Launched(xp, cast(Params, totals), reports, log_probs, data)

    def _micro_batch(
        self, params: Flat, prefix: list[int], rows: Rows, loss: Loss, temperature: float
    ) -> tuple[Flat, Params, Array]:
        xp, stage = self.xp, self._stage
        batch = pack(
            prefix,
            rows,
            end_to_end=stage.caching is Caching.PACKED,
            bucketed=self._compile is not None,
            context=stage.source.context_tokens,
        )
        real = len(rows.predicting)
        padding = 0, len(batch["targets_p"]) - real
        batch["is_real_p"] = np.pad(np.ones(real, np.float32), padding)
        extras = {
            name: xp.asarray(np.pad(x, [padding, (0, 0)][: x.ndim]))
            for name, x in rows.extras.items()
        }
        inputs = params.buffers, {name: xp.asarray(x) for name, x in batch.items()}, extras
        found = None
        if self._compile:
            shapes = *(x.shape for x in (batch | extras).values()), *extras
            # A model that reads an array's value on the way cannot be traced.
            with unless_unsupported():
                found = self._compiled(params.packing, loss, temperature, shapes)(*inputs)
        if not found:
            found = self._differentiate(params.packing, loss, temperature, *inputs)
            self._compile = None
        return params.like(found[0]), found[1], found[2]

    def _compile_for(self, packing: Packing, loss: Loss, temperature: float, _: object) -> Step:
        """A function for each set of shapes, so that those of long ago can be dropped."""
        assert self._compile
        return self._compile(functools.partial(self._differentiate, packing, loss, temperature))

    def _differentiate(
        self,
        packing: Packing,
        loss: Loss,
        temperature: float,
        buffers: Params,
        batch: Params,
        extras: Params,
    ) -> tuple[Params, Params, Array]:
        xp, stage, tuning = self.xp, self._stage, self._tuning
        chunk_tokens = few_chunks(len(batch["targets_p"]))
        head = Head(stage, temperature, trains=self._trains_ends, chunk_tokens=chunk_tokens)

        def objective(scaled: Params) -> tuple[Array, Params]:
            tuning.bind_scaled(scaled)
            hidden_pd = xp.take(self._forward(batch), batch["predicting_p"])
            log_probs_p = head.differentiable(hidden_pd, batch["targets_p"]) * batch["is_real_p"]
            sums = loss(log_probs_p, extras)
            return sums["loss"], sums | {"": log_probs_p}

        # Scaling and casting are linear and elementwise, so they are done on whole buffers, both
        # ways. Within the gradient, each view of a buffer would be padded to the buffer's size.
        scaled = tuning.scaled(Flat(xp, packing, buffers)).map(lambda x: xp.astype(x, stage.dtype))
        (_, sums), grads = xp.value_and_grad(objective, dict(scaled))
        wide = Flat.of(xp, grads).map(lambda x: xp.astype(x, "float32"))
        log_probs_p = sums.pop("")
        return tuning.scaled(wide).buffers, sums, log_probs_p

    def _forward(self, batch: Params) -> Array:
        stage, tokens_bt = self._stage, batch["tokens_bt"]
        if not stage.caching.uses_slots:
            return stage.plain(tokens_bt, None, stage.blocks)
        starts_b = batch.get("positions_n", np.zeros(len(tokens_bt), int))
        attention = PackedAttention(self.xp, batch)
        return stage.run(tokens_bt, starts_b, None, attention, None, training=True)[0]
