"""The torch side of the array protocol, on CUDA, MPS or the CPU."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

from mlxcluster.arrays import spares
from mlxcluster.arrays.protocol import Array, Backend, Host, Params, Pullback, takes_cpu_path
from mlxcluster.backends.torch.attention import attention
from mlxcluster.backends.torch.hardware import has_mps
from mlxcluster.errors import InputError, first_line

_MOST_PINNED_BYTES = 1 << 24


def create(device: str) -> Backend:
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")  # See mlx/setup.py.
    device = _resolve(device)
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"torch cannot use the device {device!r} ({first_line(error)}). "
            "Pass --device cpu, mps, cuda or cuda:N."
        ) from error
    try:
        torch.from_numpy(np.zeros(1))
    except RuntimeError as error:  # As with some of NVIDIA's builds for Jetson.
        raise InputError("This torch was built for NumPy 1. Run: pip install 'numpy<2'") from error
    # TF32 products would make a float32 rank drift from the others.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    # Recent GPUs would choose it, and it takes up to 0.4 s to plan for each new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return TorchBackend(device)


def attach(device: str) -> Backend:
    return TorchBackend(_resolve(device))


def _resolve(device: str) -> str:
    if device in ("auto", "gpu"):
        gpus = {"cuda": torch.cuda.is_available(), "mps": has_mps()}
        fallback = "cpu" if device == "auto" else "cuda"
        device = next((name for name, present in gpus.items() if present), fallback)
    if device == "cuda" and (count := torch.cuda.device_count()):  # A machine's ranks take turns.
        return f"cuda:{int(os.environ.get('MLXCLUSTER_LOCAL_RANK') or 0) % count}"
    return device


class TorchBackend:
    name = "torch"
    # torch.compile takes minutes for a language model, and needs a C++ compiler or Triton.
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None

    def __init__(self, device: str) -> None:
        self.device, self.as_cpu = device, takes_cpu_path(device)
        self.capture: Any = None if self.as_cpu or device.startswith("mps") else _capture

    def fast_bfloat16(self) -> bool:
        if self.device.startswith("cuda"):
            return torch.cuda.get_device_capability(self.device) >= (8, 0)
        if self.device.startswith("mps"):
            return torch.backends.mps.is_macos_or_newer(14, 0)
        has_avx512_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        return self.device == "cpu" and has_avx512_bf16()

    def asarray(self, host: Host) -> Array:
        return self.adopt(host.astype(np.float32) if host.dtype == np.float64 else host)

    def adopt(self, host: Host) -> Array:
        if host.dtype.type is ml_dtypes.bfloat16:
            return self.adopt(host.view(np.int16)).view(torch.bfloat16)
        if host.dtype == np.float64 and self.device.startswith("mps"):
            return self.asarray(host)
        x = torch.from_numpy(host if host.flags.carray else np.array(host, order="C"))
        if self.device.startswith("cuda") and host.nbytes <= _MOST_PINNED_BYTES:
            return x.pin_memory().to(self.device, non_blocking=True)  # Or it waits for the stream.
        return x if self.device == "cpu" else x.to(self.device)

    def staging(self, elements: int, dtype: str) -> tuple[Host, Callable[[], Array]]:
        host = spares.empty(elements, dtype)
        return host, lambda: self.adopt(host)

    def channels_first(self, model: Any) -> dict[str, tuple[int, ...]]:
        return {}

    def to_host(self, x: Array) -> Host:
        if x.requires_grad or not self.as_cpu or x.is_sparse or not x.is_contiguous():
            x = x.detach().to_dense().contiguous().cpu()
        if x.dtype == torch.bfloat16:
            return x.view(torch.int16).numpy().view("bfloat16")
        return x.numpy()

    def eval(self, *pytrees: Any) -> None:
        pass

    def launch(self, *pytrees: Any) -> None:
        pass

    def download(self, arrays: Params) -> Callable[[], dict[str, Host]]:
        if self.device.startswith("mps"):
            return lambda: {name: self.to_host(x) for name, x in arrays.items()}
        copies = {name: x.to("cpu", non_blocking=True) for name, x in arrays.items()}
        on_cuda = self.device.startswith("cuda")
        copied = torch.cuda.current_stream(self.device).record_event() if on_cuda else None

        def wait() -> dict[str, Host]:
            if copied is not None:
                copied.synchronize()
            return {name: x.numpy() for name, x in copies.items()}

        return wait

    def dtype(self, x: Array) -> str:
        return str(x.dtype).removeprefix("torch.")

    def astype(self, x: Array, dtype: str) -> Array:
        return x.to(getattr(torch, dtype))

    def zeros(self, shape: Sequence[int], dtype: str = "float32") -> Array:
        return torch.zeros(tuple(shape), dtype=getattr(torch, dtype), device=self.device)

    def arange(self, stop: int) -> Array:
        return torch.arange(stop, device=self.device)

    def concat(self, xs: Sequence[Array], axis: int = 0) -> Array:
        return torch.cat(list(xs), axis)

    def unstack(self, x: Array) -> Sequence[Array]:
        return x.unbind()

    def transpose(self, x: Array, axes: Sequence[int]) -> Array:
        return x.permute(*axes)

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        return torch.index_select(x, axis, indices)

    def take_along(self, x: Array, indices: Array) -> Array:
        return torch.gather(x, -1, indices.long())

    def where(self, condition: Array, x: Array, y: Array | float) -> Array:
        return torch.where(condition, x, y)

    def minimum(self, x: Array, y: Array) -> Array:
        return torch.minimum(x, y)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return torch.clamp(x, low, high)

    def exp(self, x: Array) -> Array:
        return torch.exp(x)

    def expm1(self, x: Array) -> Array:
        return torch.expm1(x)

    def log(self, x: Array) -> Array:
        return torch.log(x)

    def sqrt(self, x: Array) -> Array:
        return torch.sqrt(x)

    def sum(self, x: Array, axis: int | None = None) -> Array:
        return torch.sum(x, axis)

    def argmax(self, x: Array) -> Array:
        return torch.argmax(x, -1)

    def sort(self, x: Array) -> Array:
        return torch.sort(x, -1).values

    def cumsum(self, x: Array) -> Array:
        return torch.cumsum(x, -1)

    def logsumexp(self, x: Array) -> Array:
        return torch.logsumexp(x, -1)

    def softmax(self, x: Array) -> Array:
        return torch.softmax(x, -1)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed % 2**64)

    def inference(self) -> AbstractContextManager[object]:
        return torch.inference_mode()

    def log_softmax_at(self, x_nv: Array, indices_n1: Array) -> Array:
        return self.take_along(x_nv.log_softmax(-1), indices_n1)[:, 0]

    def relu(self, x: Array) -> Array:
        return torch.relu(x)

    def gelu(self, x: Array) -> Array:
        return functional.gelu(x, approximate="tanh")

    def swiglu(self, gate: Array, x: Array) -> Array:
        return functional.silu(gate) * x

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        return functional.rms_norm(x, list(weight.shape), weight, eps)

    def batch_norm(
        self, x_nhwc: Array, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array, Array]:
        mean, variance = self.zeros(weight.shape), self.zeros(weight.shape)
        # With a momentum of 1, the running statistics become this batch's.
        y = functional.batch_norm(
            _nchw(x_nhwc), mean, variance, weight.float(), bias.float(), True, 1.0, eps
        )
        return _nhwc(y), mean, variance

    def conv2d(self, x_nhwc: Array, weight_oihw: Array, stride: int, padding: int) -> Array:
        return _nhwc(functional.conv2d(_nchw(x_nhwc), weight_oihw, None, stride, padding))

    def max_pool(self, x_nhwc: Array, size: int, stride: int, padding: int) -> Array:
        return _nhwc(functional.max_pool2d(_nchw(x_nhwc), size, stride, padding))

    attention = staticmethod(attention)

    def fused_adamw(
        self, old: Sequence[Array], grad: Array, step: int, **constants: float
    ) -> Sequence[Array] | None:
        """torch's kernel works in place, and is still the faster with copies."""
        if not _has_fused_adamw(self.device):
            return None
        weight, mean, square = (x.clone(memory_format=torch.contiguous_format) for x in old)
        steps = torch.full((), float(step), device=self.device)
        operands: Any = [weight], [grad.contiguous()], [mean], [square], [], [steps]
        options: dict[str, Any] = {"amsgrad": False, "maximize": False, **constants}
        torch._fused_adamw_(*operands, **options)
        return weight, mean, square

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def value_and_grad(
        self, f: Callable[[Params], tuple[Array, Params]], params: Params
    ) -> tuple[tuple[Array, Params], Params]:
        leaves = {name: x.detach().requires_grad_() for name, x in params.items()}
        with torch.enable_grad():
            value, extras = f(leaves)
        gradients = _pull_back([value], list(leaves.values()), [None])  # Ones would import SymPy.
        extras = {name: x.detach() for name, x in extras.items()}
        return (value.detach(), extras), dict(zip(leaves, gradients, strict=True))

    def vjp(
        self,
        f: Callable[..., Sequence[Array]],
        primals: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> tuple[list[Array], list[Array]]:
        leaves = [x.detach().requires_grad_() for x in primals]
        with torch.enable_grad():
            outputs = list(f(*leaves))
        return [y.detach() for y in outputs], _pull_back(outputs, leaves, cotangents)

    def with_pullback(
        self, f: Callable[[Params], Params], inputs: Params
    ) -> tuple[Params, Pullback]:
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
        with torch.enable_grad():
            outputs = f(leaves)

        def pullback(cotangents: Params) -> Params:
            with torch.enable_grad():
                terms = [(outputs[name] * x).sum() for name, x in cotangents.items()]
            gradients = _pull_back(terms, list(leaves.values()), [None] * len(terms))
            return dict(zip(leaves, gradients, strict=True))

        return {name: y.detach() for name, y in outputs.items()}, pullback


@functools.cache  # Comparing versions takes longer than a small tensor's update.
def _has_fused_adamw(device: str) -> bool:
    return device.startswith("cuda") or (device == "cpu" and torch.__version__ >= "2.4")


def _capture(f: Callable[..., Array], inputs: Sequence[Array]) -> Callable[..., Array] | None:
    from mlxcluster.backends.torch import graph

    return graph.capture(f, inputs)


def _nchw(x_nhwc: Array) -> Array:
    """No copy: this is torch's channels-last memory format."""
    return x_nhwc.permute(0, 3, 1, 2)


def _nhwc(x_nchw: Array) -> Array:
    return x_nchw.permute(0, 2, 3, 1)


def _pull_back(
    outputs: Sequence[Array], leaves: Sequence[Array], cotangents: Sequence[Array]
) -> list[Array]:
    live = [i for i, y in enumerate(outputs) if y.requires_grad]
    if not live:
        return [torch.zeros_like(x) for x in leaves]
    found = torch.autograd.grad(
        [outputs[i] for i in live], leaves, [cotangents[i] for i in live], allow_unused=True
    )
    return [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]
