"""CUDA graphs: a function's kernels are recorded once, and then launched with a single call.

A first run shows whether the function can be recorded: it must neither read a result on the host
nor upload anything. With MLXCLUSTER_AS_GPU=1, a CPU replays the operations of that run instead.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlxcluster.arrays.protocol import Array

_ATEN = torch.ops.aten


def capture(f: Callable[..., Array], inputs: Sequence[Array]) -> Callable[..., Array] | None:
    """As `Device.capture`."""
    static, tape = [x.clone() for x in inputs], Tape()
    if static[0].is_cuda:
        with torch.cuda.device(static[0].device):
            recorded = _cuda_graph(functools.partial(f, *static), tape)
    else:
        with tape.recording():
            recorded = tape.replay, f(*static)
    if recorded is None or tape.needs_the_host:
        return None
    launch, output = recorded

    def replay(*inputs: Array, _tape: Tape = tape) -> Array:
        """The tape keeps alive all the memory that the graph reads."""
        for held, x in zip(static, inputs, strict=True):
            held.copy_(x)
        launch()
        return output.clone()

    return replay


def _cuda_graph(f: Callable[[], Array], tape: "Tape") -> tuple[Callable[[], None], Array] | None:
    """Without `torch.cuda.graph`, which would empty the allocator's cache each time."""
    graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    stream = _side_stream(usual.device)
    stream.wait_stream(usual)
    try:
        with torch.cuda.stream(stream):
            with _watching_syncs() as syncs, tape.recording():
                expected = f()
            if tape.needs_the_host or any("synchronizing" in str(x.message) for x in syncs):
                return None
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                output = f()
            finally:
                graph.capture_end()
    finally:
        usual.wait_stream(stream)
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


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.needs_the_host = False
        self._calls: list[tuple[Callable[[], Any], list[Array]]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _Reads(self), self:
            yield

    def replay(self) -> None:
        for call, outputs in self._calls:
            for output, new in zip(outputs, tree_leaves(call()), strict=True):
                if output.data_ptr() != new.data_ptr():  # Or it is a view, or made in place.
                    output.copy_(new)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(func, *args, **kwargs or {})
        outputs = tree_leaves(result := call())
        self._calls.append((call, outputs))
        has_any_shape = torch.Tag.dynamic_output_shape in func.tags
        if func is _ATEN.index.Tensor:
            has_any_shape = any(x is not None and x.dtype == torch.bool for x in args[1])
        gives_a_number = not all(map(torch.is_tensor, outputs))
        self.needs_the_host |= has_any_shape or gives_a_number or func is _ATEN.lift_fresh.default
        return result


class _Reads(TorchFunctionMode):
    """Of a CPU's tensors, which pass no dispatcher."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._tape.needs_the_host |= func in (torch.Tensor.tolist, torch.Tensor.numpy)
        return func(*args, **kwargs or {})
