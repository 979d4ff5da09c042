"""CUDA graphs: a function's kernels are recorded once, and then launched with a single call.

A first run shows whether the function can be recorded: it must neither read a result on the host
nor upload anything. With MLXCLUSTER_AS_GPU=1, a CPU replays the operations of that run instead.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from mlxcluster.arrays.protocol import Array

_ATEN = torch.ops.aten
# A device's graphs share the memory pool of its first, which is kept for that. torch frees a dead
# graph's own pool only when memory runs out, and not even then if it is recording.
_first_graphs: dict[torch.device, torch.cuda.CUDAGraph] = {}


def capture(f: Callable[..., Array], inputs: Sequence[Array]) -> Callable[..., Array] | None:
    """As `Device.capture`."""
    static, tape = [x.clone() for x in inputs], Tape()
    if static[0].is_cuda:
        with torch.cuda.device(static[0].device):
            recorded = _cuda_graph(functools.partial(f, *static), tape)
    else:
        recorded = tape.replay, tape.record(functools.partial(f, *static))
    if recorded is None or tape.needs_the_host:
        return None
    launch, output = recorded

    def replay(*inputs: Array, _tape: Tape = tape) -> Array:
        """The tape keeps alive the weights and the cache that the graph reads."""
        for held, x in zip(static, inputs, strict=True):
            held.copy_(x)
        launch()
        return output.clone()  # Another graph of the pool may overwrite it.

    return replay


def _cuda_graph(f: Callable[[], Array], tape: "Tape") -> tuple[Callable[[], None], Array] | None:
    """Without `torch.cuda.graph`, which would empty the allocator's cache each time."""
    graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    stream, first = _side_stream(usual.device), _first_graphs.get(usual.device)
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            with _watching_syncs() as syncs:
                expected = tape.record(f)
            if tape.needs_the_host or any("synchronizing" in str(x.message) for x in syncs):
                return None
            graph.capture_begin(first.pool() if first else None, capture_error_mode="thread_local")
            try:
                output = f()
            finally:
                graph.capture_end()
    except torch.cuda.OutOfMemoryError:  # A plain step can still use what the allocator has cached.
        return None
    finally:
        usual.wait_stream(stream)
    _first_graphs.setdefault(usual.device, graph)
    graph.replay()
    return (graph.replay, output) if torch.allclose(output, expected, 0.02, 0.02) else None


@functools.cache  # cuBLAS keeps a workspace for each.
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _watching_syncs() -> Iterator[list[warnings.WarningMessage]]:
    """Also those within an operation, which no tape sees."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        caught.clear()  # Its own, that the mode is a prototype.
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


@dataclass(eq=False)
class _Made:
    """On a tape, in place of a tensor that one of its operations made."""

    last_use: int


class Tape(TorchDispatchMode):
    """The operations of one run. It keeps the tensors that existed before, and the result.

    Keeping those between would keep every weight of a quantized model unpacked.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.needs_the_host = False
        self._calls: list[tuple[Callable[..., Any], Any, list[_Made]]] = []
        self._made: Any = WeakIdKeyDictionary()
        self._result: Array = None

    def record(self, f: Callable[[], Array]) -> Array:
        with _Reads(self), self:
            self._result = f()
        self._use(self._result)
        return self._result

    def replay(self) -> None:
        """Writes to the result of the run that was recorded, as a graph does."""
        live: dict[_Made, Array] = {}
        for number, (func, arguments, outputs) in enumerate(self._calls):
            args, kwargs = tree_map_only(_Made, live.get, arguments)
            live.update(zip(outputs, tree_leaves(func(*args, **kwargs)), strict=True))
            live = {made: x for made, x in live.items() if made.last_use > number}
        self._result.copy_(live[self._made[self._result]])

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        outputs = tree_leaves(result)
        if _needs_the_host(func, args, outputs):
            self.needs_the_host = True
            return result
        arguments = tree_map_only(torch.Tensor, self._use, (args, kwargs or {}))
        for x in outputs:
            self._made[x] = _Made(len(self._calls))
        self._calls.append((func, arguments, [self._made[x] for x in outputs]))
        return result

    def _use(self, x: Array) -> Array | _Made:
        if made := self._made.get(x):
            made.last_use = len(self._calls)
        return made or x


def _needs_the_host(func: Any, args: Any, outputs: Sequence[Any]) -> bool:
    has_any_shape = torch.Tag.dynamic_output_shape in func.tags
    if func is _ATEN.index.Tensor:
        has_any_shape = any(x is not None and x.dtype == torch.bool for x in args[1])
    gives_a_number = not all(map(torch.is_tensor, outputs))
    return has_any_shape or gives_a_number or func is _ATEN.lift_fresh.default


class _Reads(TorchFunctionMode):
    """Of a CPU's tensors, which pass no dispatcher."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tape.needs_the_host |= func in (torch.Tensor.tolist, torch.Tensor.numpy)
        return func(*args, **kwargs or {})
