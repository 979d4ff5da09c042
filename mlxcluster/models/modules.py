"""A user's own `mlx.nn.Module` or `torch.nn.Module`, as a chain of segments.

A `Sequential` gives a segment for each child, and anything else is one segment. A child with
`experts` and `route` is a mixture. Tensors get torch's names and layouts, so that the same
module, written in each framework, can share a job.
"""

import importlib
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

from mlxcluster.arrays import Array, Host, Params
from mlxcluster.errors import Misuse
from mlxcluster.models.segments import (
    Context,
    Cost,
    Expert,
    Mixture,
    Output,
    Routing,
    Segment,
    SegmentedModel,
    Tensor,
)

_VIEWS = {
    "mlx": ("mlx.nn", "mlxcluster.backends.mlx.module"),
    "torch": ("torch.nn", "mlxcluster.backends.torch.module"),
}


class ModuleView(Protocol):
    """What a framework supplies. A `part` is the module, or a module inside it."""

    tensors: Mapping[str, Tensor]

    def read(self, name: str) -> Host:
        """A float32 copy."""

    def write(self, name: str, value: Host) -> None: ...
    def names(self, part: Any) -> tuple[str, ...]: ...

    def chain(self, part: Any) -> Sequence[Any] | None:
        """The children of a plain `Sequential`."""

    def bound(self, part: Any, context: Context, tensors: Params) -> AbstractContextManager[Params]:
        """Meanwhile the part computes with these. Afterwards the dict holds its new buffers."""


def backend_of(module: Any) -> str:
    for backend, (framework, _) in _VIEWS.items():
        if framework in sys.modules and isinstance(module, sys.modules[framework].Module):
            return backend
    raise Misuse(
        f"A model is an mlx.nn.Module or a torch.nn.Module, not a {type(module).__name__}."
    )


def view_of(module: Any) -> ModuleView:
    return importlib.import_module(_VIEWS[backend_of(module)][1]).ModuleView(module)


def from_module(module: Any) -> SegmentedModel:
    """It maps `x` to `x`, so it still needs a segment that reads the batch, and one for a loss."""
    view = view_of(module)
    segments = [
        (_mixture if hasattr(part, "experts") and hasattr(part, "route") else _segment)(
            view, part, f"{i}:{type(part).__name__}"
        )
        for i, part in enumerate(_links(view, module))
    ]
    return SegmentedModel(view.tensors, segments, view.read, weight=len, overwrite=view.write)


def between(
    reader: Segment | Mixture,
    model: SegmentedModel,
    scorer: Segment | Mixture,
    weight: Callable[[Any], float],
) -> SegmentedModel:
    """`from_module`'s model, after a segment that reads the batch and before one for the loss."""
    first, *rest = model.segments

    def forward(context: Context, tensors: Params, _: Array | None) -> Output:
        return first.forward(context, tensors, reader.forward(context, {}, None).x)

    # Token ids have no gradient, so they must not be what one segment hands to the next.
    start = [replace(first, forward=forward)] if isinstance(first, Segment) else [reader, first]
    return replace(model, segments=[*start, *rest, scorer], weight=weight)


def _links(view: ModuleView, part: Any) -> Iterator[Any]:
    if (children := view.chain(part)) is None:
        yield part
    for child in children or ():
        yield from _links(view, child)


def _segment(view: ModuleView, part: Any, name: str) -> Segment | Mixture:
    def forward(context: Context, tensors: Params, x: Array | None) -> Output:
        xp, weights = context.xp, [tensors[n] for n in names if view.tensors[n].role != "buffer"]
        if weights and "float" in xp.dtype(x):
            x = xp.astype(x, xp.dtype(weights[0]))  # The compute dtype, which a batch may not have.
        with view.bound(part, _own_seed(context, name), tensors) as buffers:
            y = part(x)
        return Output(y, buffers=buffers)

    names = view.names(part)
    return Segment(name, names, forward, _cost(view, part))


def _mixture(view: ModuleView, part: Any, name: str) -> Segment | Mixture:
    def route(context: Context, tensors: Params, x: Array) -> Routing:
        with view.bound(part, _own_seed(context, name), tensors):
            residual, tokens_nd, choices_nk, gates_nk, *penalty = part.route(x)
        counts = penalty and context.training
        sums = {"loss": context.xp.astype(penalty[0], "float32")} if counts else {}
        return Routing(residual, tokens_nd, choices_nk, gates_nk, sums)

    def expert(i: int, module: Any) -> Expert:
        segment = _segment(view, module, f"{name}.{i}")
        return Expert(segment.tensors, lambda *inputs: segment.forward(*inputs).x)

    experts = [expert(i, module) for i, module in enumerate(part.experts)]
    theirs = {tensor for expert in experts for tensor in expert.tensors}
    router = tuple(tensor for tensor in view.names(part) if tensor not in theirs)
    return Mixture(name, router, route, experts, _cost(view, part))


def _own_seed(context: Context, segment: str) -> Context:
    return context._replace(seed=zlib.crc32(f"{context.seed} {segment}".encode()))


def _cost(view: ModuleView, part: Any) -> Cost:
    """Without running it, a layer's size is the best guess at its work."""
    return Cost(flops=2 * sum(view.tensors[name].size for name in view.names(part)))
