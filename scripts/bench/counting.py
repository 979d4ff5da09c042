"""Counting, on a CPU, what a GPU would be asked to do.

MLX's launches are read off each graph as it is evaluated. A view is free, and a concatenation costs
one for each input. A stall is a wait that leaves the device idle: for work that was not launched
ahead, or for the last that was.

torch's are the operations that reach its dispatcher, less views, and a graph's replay is one. A
sync is a call that makes the host wait for a CUDA stream, or for a download with nothing launched
behind it. Blocking uploads also do, but a CPU has none to count.
"""

import contextlib
import copy
import io
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

_MLX_VIEWS = {
    *("AsStrided", "Broadcast", "BroadcastAxes", "Copy", "CustomTransforms", "Depends"),
    *("ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "StopGradient"),
    *("Transpose", "Unflatten", "View"),
}
_TORCH_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "lift_fresh", "new_empty"}
_TORCH_SYNCS = {"_local_scalar_dense", "equal", "is_nonzero", "masked_select", "nonzero"}


@dataclass
class Counts:
    kinds: Counter[str] = field(default_factory=Counter)
    waits: int = 0  # MLX's stalls, or torch's syncs.
    replayed: int = 0  # Operations within torch's graphs, which the host does not launch.
    evaluating_s: float = 0.0  # Of `time.thread_time`, what went to evaluating and counting.

    @property
    def launches(self) -> int:
        return self.kinds.total()

    def take(self) -> "Counts":
        """Those so far. Counting starts again."""
        taken = copy.copy(self)
        vars(self).update(vars(Counts()))
        return taken

    def __sub__(self, other: "Counts") -> "Counts":
        return Counts(
            self.kinds - other.kinds, self.waits - other.waits, self.replayed - other.replayed
        )


@contextlib.contextmanager
def mlx_counts(*, training: bool = False, fused: bool = True) -> Iterator[Counts]:
    """Enter it before anything is compiled, and take the counts after a warm-up.

    An `mx.fast` call is one kernel on Metal, but a CPU's graph shows its parts. So with `fused`,
    each is replaced by one launch with one more in the backward pass, and results mean nothing.
    In `training`, attention keeps its parts, as it does on Metal. Without `fused`, only
    `evaluating_s` is kept.
    """
    from mlx.utils import tree_flatten

    from mlxcluster.backends.mlx.setup import mx

    counts, evaluate, newest = Counts(), mx.eval, list[Any]()

    def counted(function: Callable[..., Any], *, waits: bool = True) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            began, graph = time.thread_time(), io.StringIO()
            if not (arrays := [x for _, x in tree_flatten(args) if isinstance(x, mx.array)]):
                counts.evaluating_s += time.thread_time() - began
                return function(*args, **kwargs)
            if fused:
                mx.export_to_dot(graph, *arrays)
            counts.kinds += (launched := _launches(graph.getvalue()))
            if waits and (launched or any(x is y for x in arrays for y in newest)):
                counts.waits += 1
                newest.clear()
            elif launched:
                newest[:] = arrays
            evaluate(arrays)
            counts.evaluating_s += time.thread_time() - began
            return function(*args, **kwargs)

        return call

    def one_launch(x: Any, *args: Any, **kwargs: Any) -> Any:
        others = [y for y in (*args, *kwargs.values()) if isinstance(y, mx.array)]
        return mx.cumsum(mx.depends([x], [*map(mx.stop_gradient, others)])[0][..., None], -1)[
            ..., 0
        ]

    with contextlib.ExitStack() as patches:
        waiting = [(mx, "eval"), (np, "asarray"), (np, "array")]
        waiting += [(mx.array, x) for x in ("item", "tolist", "__bool__", "__float__", "__int__")]
        for owner, name in waiting:
            patches.enter_context(patch.object(owner, name, counted(getattr(owner, name))))
        patches.enter_context(patch.object(mx, "async_eval", counted(mx.async_eval, waits=False)))
        fast = [
            "rms_norm",
            "layer_norm",
            "rope",
            *["scaled_dot_product_attention"] * (not training),
        ]
        for name in fast if fused else ():
            patches.enter_context(patch.object(mx.fast, name, one_launch))
        yield counts


def _launches(graph: str) -> Counter[str]:
    inputs, kinds = Counter(re.findall(r"-> (\d+)\n", graph)), Counter[str]()
    for node, kind in re.findall(r'(\d+) \[label ="(\w+)', graph):
        if kind not in _MLX_VIEWS:
            kinds[kind] += inputs[node] if kind == "Concatenate" else 1
    return kinds


@contextlib.contextmanager
def torch_counts() -> Iterator[Counts]:
    import torch
    from torch.overrides import TorchFunctionMode
    from torch.utils._python_dispatch import TorchDispatchMode

    from mlxcluster.backends.torch.graph import Tape

    counts, replay, newest = Counts(), Tape.replay, list[Any]()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            with self:  # Without autograd, composite operations arrive whole.
                if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
            name = func.overloadpacket.__name__
            is_masked = name == "index" and any(
                x is not None and x.dtype == torch.bool for x in args[1]
            )
            counts.waits += name in _TORCH_SYNCS or "unique" in name or is_masked
            if not (func.is_view or name in _TORCH_FREE):
                counts.kinds[name] += 1
                newest.clear()
            return func(*args, **kwargs or {})

    class Downloads(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            counts.waits += func in (torch.Tensor.tolist, torch.Tensor.cpu)
            if func is torch.Tensor.to and (kwargs or {}).get("non_blocking"):
                newest.append(args[0])
            elif func is torch.Tensor.numpy and any(x is args[0] for x in newest):
                counts.waits += 1
                newest.clear()
            return func(*args, **kwargs or {})

    def launch_graph(tape: Tape) -> None:
        before = counts.kinds.copy()
        replay(tape)
        counts.replayed += counts.launches - before.total()
        counts.kinds = before + Counter(graph=1)

    with Downloads(), Operations(), patch.object(Tape, "replay", launch_graph):
        yield counts


class Row(NamedTuple):
    """The counts of some work that both did so many `times`."""

    work: str
    ours: Counts
    peer: Counts
    times: int = 1
    python_s: tuple[float, float] | None = None  # To build the graph: ours, and the peer's.

    def show(self, *, kinds: bool) -> None:
        ours, peer = (side.launches / self.times for side in (self.ours, self.peer))
        waits = ", ".join(f"{side.waits / self.times:.3g}" for side in (self.ours, self.peer))
        launches = f"{ours:,.0f}"
        if self.ours.replayed:
            launches += f", and {self.ours.replayed / self.times:,.0f} in a graph"
        python = f"{self.python_s[0] / self.python_s[1]:.2f}" if self.python_s else ""
        cells = self.work, launches, f"{peer:,.0f}", f"{ours / peer:.2f}", waits, python
        print("|", " | ".join(cells), "|")
        for side in (self.ours, self.peer) if kinds else ():
            print("   ", *(f"{x} {n / self.times:g}," for x, n in side.kinds.most_common()))
