"""`Predictor`: a loaded and probed stage of a model, to sample from and to score with."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mlxcluster.arrays import Backend, Host
from mlxcluster.arrays.random import Stream
from mlxcluster.collectives import Group
from mlxcluster.inference.generate import Sampled, Sampling, generate
from mlxcluster.inference.runner import Decoder
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.backend import free_bytes, load_model, loading, side_of
from mlxcluster.lm.datum import Datum, by_prefix, per_datum
from mlxcluster.lm.head import Head
from mlxcluster.lm.probe import Probe, check_fleet
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.stage import Past, Stage, unless_unsupported
from mlxcluster.lm.weight_mapping import block_of

# Sequences that share no prefix are packed into micro-batches of up to so many tokens.
PACKED_TOKENS = 1024


class Accelerator(Protocol):
    """What a backend has for a CPU, in `backends/*/cpu.py`."""

    def copy_weights(self, most_bytes: float) -> int:
        """Settle, once, whether the kernels get a copy of the weights. Gives its bytes."""

    def decoder(self) -> Decoder | None: ...
    def use_threads(self, count: int) -> None: ...


def load_predictor(
    source: ModelSource, xp: Backend, dtype: str, blocks: range | None = None, *, ends: bool = True
) -> "Predictor":
    """With the adapter that came with the model, if one did."""
    predictor = Predictor(source, xp, dtype, blocks, ends=ends)
    if source.adapter:
        model = predictor.stage.model
        adapter = load_adapter(source.adapter, source, model.lora.layers)
        for path, (down, up) in adapter.pairs.items():
            if block_of(path) in predictor.stage.blocks:
                pair = [xp.astype(xp.asarray(x), dtype) for x in (down, up * adapter.scale)]
                model.lora.set(path, *pair)
    return predictor


class Predictor:
    """Of these `blocks` or else of all, and with `ends` of the embedding and the head."""

    def __init__(
        self,
        source: ModelSource,
        xp: Backend,
        dtype: str,
        blocks: range | None = None,
        *,
        ends: bool = True,
        frozen: bool = True,
    ) -> None:
        self.xp = xp
        model = load_model(source, xp, dtype, frozen=frozen)
        self.stage = stage = Stage(model, source, xp, dtype, blocks)
        wanted = {*stage.blocks, None} if ends or stage.blocks_read_ends else {*stage.blocks}
        model.load_weights([name for name in model.shapes if block_of(name) in wanted])
        self._accelerator: Accelerator | None = None
        if xp.device == "cpu":
            self._accelerator = side_of(xp, "cpu").Accelerator(stage, frozen=frozen, ends=ends)
        probe = Probe(stage, ends=ends)
        with loading(source, xp):
            probe.settle()
        self._has_cpu_decoder = False
        with unless_unsupported():
            if decoder := self._accelerator and self._accelerator.decoder():
                has_head = not ends or probe.has_logits_of(decoder)
                self._has_cpu_decoder = has_head and probe.decodes(decoder)

    def decoder(self) -> Decoder:
        """The fastest, for the weights as they are now."""
        accelerator = self._accelerator if self._has_cpu_decoder else None
        return (accelerator and accelerator.decoder()) or self.stage

    def copy_for_kernels(self, most_bytes: float) -> int:
        """Settle, once, whether the CPU kernels may copy the weights. Gives the bytes they take."""
        return self._accelerator.copy_weights(most_bytes) if self._accelerator else 0

    def use_threads(self, count: int) -> None:
        if self._accelerator:
            self._accelerator.use_threads(count)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        streams: Sequence[Sequence[Stream]],
        sampling: Sampling,
    ) -> list[list[Sampled]]:
        """For each prompt, a completion per stream."""
        self.copy_for_kernels(free_bytes(self.xp) / 2)
        return generate(self.decoder(), prompts, streams, sampling)

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        streams: Sequence[Sequence[Stream]],
        sampling: Sampling,
    ) -> list[list[list[int]]]:
        groups = self.generate(prompts, streams, sampling)
        return [[completion.tokens for completion in group] for group in groups]

    def log_probs(
        self, data: Sequence[Datum], temperature: float = 1.0, micro_batch: int | None = None
    ) -> list[Host]:
        """Of each datum's trained tokens."""
        stage, head, found = self.stage, Head(self.stage, temperature), list[Host]()
        with self.xp.inference():
            for prefix, micro_batches in by_prefix(data, *micro_batch_limits(data, micro_batch)):
                past = stage.forward([prefix])[1] if prefix else Past()
                for rows in micro_batches:
                    log_probs = head.score(stage.forward(rows.inputs, None, past)[0], rows)
                    found.append(self.xp.to_host(log_probs))
        return per_datum(found, data)

    def score(self, prompt: Sequence[int], completions: Sequence[Sequence[int]]) -> Host:
        """The log-probability of each of the completions' tokens, end to end."""
        return np.concatenate(self.log_probs([Datum.completing(prompt, c) for c in completions]))

    def check_fleet(self, group: Group, longest_tokens: int = 0) -> None:
        check_fleet(self.stage, group, longest_tokens)


def micro_batch_limits(data: Sequence[Datum], rows: int | None) -> tuple[int, float]:
    return (rows, math.inf) if rows else (len(data), PACKED_TOKENS)
