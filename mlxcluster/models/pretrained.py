"""A library's language model as a chain of segments, so that any algorithm can split it.

Each segment calls a `Stage` for its own blocks, with the weights that the algorithm hands it. All
other weights are NaN. Batches are lists of `Datum`, whose tokens lie end to end between segments.
"""

import functools
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.collectives import Group
from mlxcluster.lm.all_weights import fused_weights
from mlxcluster.lm.backend import load_model, loading
from mlxcluster.lm.cut import NeedsEarlierBlocks
from mlxcluster.lm.datum import Datum, Loss, Rows, count_inputs, count_trained
from mlxcluster.lm.head import Head
from mlxcluster.lm.probe import compare_logits, long_probe, require_causal
from mlxcluster.lm.settings import ModelSettings
from mlxcluster.lm.sizes import Sizes, measure
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.stage import Stage
from mlxcluster.lm.tuning import check_tunable, make_tuning
from mlxcluster.lm.weight_mapping import block_of
from mlxcluster.models.segments import (
    Context,
    Cost,
    Fetch,
    Output,
    Role,
    Segment,
    SegmentedModel,
    Tensor,
    never,
)

_UNTIED_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|output)\.weight$")

Forward = Callable[[range | None, Context, Params, Array | None], Output]


class Pretrained:
    """For sequences of about so many `tokens`. With LoRA, the model's own weights are frozen."""

    def __init__(
        self,
        source: ModelSource,
        settings: ModelSettings,
        loss: Loss,
        xp: Backend,
        dtype: str,
        *,
        tokens: int,
        seed: int,
    ) -> None:
        self._xp, self._dtype, self._loss, self._tokens = xp, dtype, loss, tokens
        check_tunable(source, settings)
        self._backend = backend = load_model(source, xp, dtype, frozen=False)
        self._stage = Stage(backend, source, xp, dtype)
        self._stage.require_cuts()
        self._lora = (
            make_tuning(backend, source, settings, xp, dtype) if settings.lora_rank else None
        )
        start = self._lora.initial(seed) if self._lora else {}
        self._start = {name: xp.to_host(x) for name, x in start.items()}
        self._read = (
            backend.files.read if self._lora else fused_weights(backend.files, backend.lora.layers)
        )
        role = _role(settings)
        tensors = {name: Tensor(shape, role) for name, shape in backend.shapes.items()}
        tensors |= {name: Tensor(x.shape) for name, x in self._start.items()}
        segments = _segments(
            tensors, measure(source, dtype), tokens, self._forward, self._stage.blocks_read_ends
        )
        self.model = SegmentedModel(tensors, segments, self._initial, count_trained)

    def batch(self, data: Sequence[Datum]) -> Sequence[Datum]:
        return data

    def tokens(self, batch: Sequence[Datum]) -> int:
        return count_inputs(batch)

    def save(self, fetch: Fetch, folder: Path) -> None:
        if self._lora:
            self._lora.save({name: self._xp.asarray(fetch(name)) for name in self._start}, folder)
        else:
            self._backend.files.save(self._backend.shapes, fetch, folder)

    def saved(self, folder: Path) -> Fetch:
        if not self._lora:
            return self._backend.read_checkpoint(folder)
        params = self._lora.load(folder)
        return lambda name: self._xp.to_host(params[name])

    def check_fleet(self, group: Group) -> None:
        """Where the libraries differ, each rank runs the whole model, a segment at a time."""
        if len(set(group.gather_json(self._xp.name))) == 1:
            return
        xp = self._xp
        x: Array = None
        context = self._context(long_probe(self._stage, self._tokens + 1))
        with loading(self._stage.source, xp):
            for segment in self.model.segments:
                weights = self._weights(segment.tensors)
                if segment is not self.model.segments[-1]:
                    xp.eval(x := segment.forward(context, weights, x).x)
        self._bind(weights)
        compare_logits(self._stage, group, self._stage.logits(x[-8:]))
        self._backend.unset_weights(self._own(weights))

    def check_start(self) -> None:
        """No rank holds the model for the probe, but its first block shows if it is causal."""
        xp, first = self._xp, self.model.segments[1]
        context, weights = self._context(long_probe(self._stage, 0)), self._weights(first.tensors)

        def block(x_nd: Host) -> Array:
            return first.forward(context, weights, xp.astype(xp.asarray(x_nd), self._dtype)).x

        with loading(self._stage.source, xp):
            require_causal(self._stage, block, count_inputs(context.batch))

    def _context(self, tokens: list[int]) -> Context:
        return Context(self._xp, [Datum(tokens, [False] * len(tokens))], False)

    def _weights(self, names: Collection[str]) -> Params:
        xp = self._xp
        return {n: xp.astype(xp.asarray(self._initial(n)), self._dtype) for n in names}

    def _initial(self, name: str) -> Host:
        return self._start[name] if name in self._start else self._read(name)

    def _forward(
        self, blocks: range | None, context: Context, tensors: Params, x_nd: Array | None
    ) -> Output:
        """With no `blocks` the head, and with an empty range the embedding."""
        stage, rows = self._stage, Rows(context.batch)
        self._bind(tensors)
        try:
            if blocks is not None:
                return Output(stage.forward(rows.inputs, x_nd, blocks=blocks)[0])
            head = Head(stage, trains=not self._lora)
            if context.training:
                return Output(None, head.loss(self._loss, x_nd, rows)[0])
            return Output(None, self._loss(head.score(x_nd, rows), {}))
        except NeedsEarlierBlocks as error:
            raise stage.cannot_be_split() from error
        finally:
            self._backend.unset_weights(self._own(tensors))

    def _bind(self, tensors: Params) -> None:
        self._backend.set_weights({name: tensors[name] for name in self._own(tensors)})
        if self._lora:
            self._lora.bind({name: x for name, x in tensors.items() if name in self._start})

    def _own(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name not in self._start]


def outline(source: ModelSource, settings: ModelSettings, tokens: int) -> SegmentedModel:
    """The same chain from the files' headers alone, to forecast with. It cannot be run."""
    sizes, role = measure(source, "bfloat16"), _role(settings)
    shapes = (pair for part in (sizes.ends, *sizes.units) for pair in part.shapes.items())
    tensors = {name: Tensor(shape, role) for name, shape in shapes}
    if settings.lora_rank:
        tensors |= {
            f"{path}.lora": Tensor((n,)) for path, n in sizes.lora_weights(settings).items()
        }
    segments = _segments(tensors, sizes, tokens, never, sizes.blocks_read_ends)
    return SegmentedModel(tensors, segments, never, never)


def _role(settings: ModelSettings) -> Role:
    """Of the model's own weights."""
    return "frozen" if settings.lora_rank else "trainable"


def _segments(
    tensors: Mapping[str, Tensor], sizes: Sizes, tokens: int, forward: Forward, read_ends: bool
) -> list[Segment]:
    """Tensors outside the blocks go to both ends, except an untied head and large embeddings."""
    ends = [name for name in tensors if block_of(name) is None]
    heads = [name for name in ends if re.search(r"(^|\.)(lm_head|embed_out|output)\.", name)]
    if not any(_UNTIED_HEAD.search(name) for name in heads):
        heads = []  # It is tied, though it may have a bias or a layer of its own.
    largest = max(tensors[name].size for name in heads or ends)
    tables = [name for name in ends if re.search("embed|wte", name) and name not in heads]
    inputs = [name for name in tables if heads and tensors[name].size >= largest]

    def segment(name: str, names: list[str], blocks: range | None, *each: float) -> Segment:
        cost = Cost(2 * tokens * each[0], math.ceil(tokens * each[1]), tokens * sizes.width)
        return Segment(name, tuple(names), functools.partial(forward, blocks), cost)

    chain = [segment("embedding", [n for n in ends if n not in heads], range(0), 0, sizes.width)]
    for unit in sizes.units:
        names = [name for name in tensors if block_of(name) in unit.blocks]
        label = re.sub(r"(\.\d+)\..*", r"\1", min(names, key=lambda name: block_of(name) or 0))
        label += f"-{unit.blocks[-1]}" * (len(unit.blocks) > 1)
        names += chain[0].tensors if read_ends else []
        attended = len(unit.blocks) * tokens * sizes.width
        chain.append(
            segment(label, names, unit.blocks, unit.multiplied + attended, unit.activations)
        )
    logits = 3 * largest / (sizes.width or 1)
    return [*chain, segment("lm_head", [n for n in ends if n not in inputs], None, largest, logits)]
