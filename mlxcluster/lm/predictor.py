"""`Predictor`: a loaded and probed stage of a model, to sample from and to score with."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from mlxcluster.arrays import Array, Backend, Host
from mlxcluster.arrays.capacity import free_bytes
from mlxcluster.arrays.random import Stream
from mlxcluster.collectives import Group
from mlxcluster.inference.decoder import Decoder
from mlxcluster.inference.generate import Sampled, Sampling, generate
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.ring import Ring
from mlxcluster.inference.runner import Runner
from mlxcluster.lm import passes
from mlxcluster.lm.adapters import load_adapter
from mlxcluster.lm.backend import load_model, loading, side_of
from mlxcluster.lm.datum import Datum, PrefixGroup, Rows, by_prefix, per_datum
from mlxcluster.lm.head import Head
from mlxcluster.lm.probe import Probe, compare_logits, long_probe
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.stage import Stage, unless_unsupported
from mlxcluster.lm.weight_mapping import block_of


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
        self.xp, self.ring, self._role = xp, Ring(), ""
        model = load_model(source, xp, dtype, frozen=frozen)
        self.stage = stage = Stage(model, source, xp, dtype, blocks)
        self._accelerator: Accelerator | None = None
        self._has_cpu_decoder = False
        may_merge = frozen and dtype == "float32" and not source.is_quantized
        self._merged_bytes: int | None = None if may_merge else 0
        # The blocks whose weights are here, with None for the ends.
        self.held: set[int | None] = {*stage.blocks}
        if not (ends or stage.blocks):
            return
        self.held |= {None} if ends or stage.blocks_read_ends else set()
        model.load_weights([name for name in model.shapes if block_of(name) in self.held])
        if xp.as_cpu:
            self._accelerator = side_of(xp, "cpu").Accelerator(stage, frozen=frozen, ends=ends)
        probe = Probe(stage, ends=ends)
        with loading(source, xp):
            probe.settle()
        with unless_unsupported():
            if decoder := self._accelerator and self._accelerator.decoder():
                has_head = not ends or probe.has_logits_of(decoder)
                self._has_cpu_decoder = has_head and probe.decodes(decoder)

    def join(self, ring: Ring, role: str = "model") -> None:
        """Be one stage in this ring. Its first rank then uses the model, within `ring.lead`."""
        self.ring, self._role = ring, role
        ring.relays[f"{role} samples"] = self._relay_sampling
        ring.relays[f"{role} scores"] = self._relay_scoring

    def decoder(self) -> Decoder:
        """The fastest, for the weights as they are now."""
        accelerator = self._accelerator if self._has_cpu_decoder else None
        return (accelerator and accelerator.decoder()) or self.stage

    def copy_weights(self, most_bytes: float) -> int:
        """Settle, once, whether sampling may copy the weights. Gives the bytes that takes.

        A CPU lays them out for its kernels. A GPU merges LoRA into them, but only in float32,
        since fewer bits would round a small update away.
        """
        if self._accelerator:
            return self._accelerator.copy_weights(most_bytes)
        if self._merged_bytes is None:
            linears = self.stage.model.lora.linears
            size = 4 * sum(i * o for path, (i, o) in linears.items() if block_of(path) in self.held)
            self._merged_bytes = size if size <= most_bytes else 0
        return self._merged_bytes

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
        with self.sampling() as pipeline:
            return generate(pipeline, prompts, streams, sampling)

    @contextlib.contextmanager
    def sampling(self) -> Iterator[Pipeline]:
        """For an engine, which must be idle at the end."""
        self.ring.call(f"{self._role} samples")
        with self._pipeline() as pipeline:
            yield pipeline
            pipeline.dismiss()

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
        head, groups = Head(self.stage, temperature), by_prefix(data, micro_batch)
        with self.xp.inference():
            found = [self.xp.to_host(head.score(x, rows)) for rows, x in self._outputs(groups)]
        return per_datum(found, data)

    def score(self, prompt: Sequence[int], completions: Sequence[Sequence[int]]) -> Host:
        """The log-probability of each of the completions' tokens, end to end."""
        return np.concatenate(self.log_probs([Datum.completing(prompt, c) for c in completions]))

    def check_fleet(self, group: Group, longest_tokens: int = 0) -> None:
        """Refuse a job whose copies of the model differ, up to that many tokens.

        `group` has the first rank of each copy.
        """
        if group.size == 1:
            return
        tokens = long_probe(self.stage, longest_tokens + 1)
        data = [Datum(tokens, [True] * len(tokens))]
        with self.xp.inference():
            [(_, hidden_nd)] = self._outputs(by_prefix(data))
            compare_logits(self.stage, group, self.stage.logits(hidden_nd[-8:]))

    @contextlib.contextmanager
    def _pipeline(self) -> Iterator[Pipeline]:
        self.copy_weights(free_bytes(self.xp) / 2)
        with self.stage.model.lora.merged() if self._merged_bytes else contextlib.nullcontext():
            yield Pipeline(Runner(self.decoder()), self.ring)

    def _relay_sampling(self) -> None:
        with self._pipeline() as pipeline:
            pipeline.relay()

    def _outputs(self, groups: Iterable[PrefixGroup]) -> Iterator[tuple[Rows, Array]]:
        self.ring.call(f"{self._role} scores")
        return passes.outputs(self.ring, passes.NoGradient(self.stage), groups)

    def _relay_scoring(self) -> None:
        with self.xp.inference():
            passes.relay_outputs(self.ring, passes.NoGradient(self.stage))
