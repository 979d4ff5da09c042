"""The array protocol: all that algorithms, losses and optimizers may ask of a framework.

It has four parts: `Arrays`, `Autodiff`, `Device` and `Layers`. A `Backend` is all of them.

Beyond these methods, code may use what the three libraries share on the array itself:
arithmetic, comparisons, `@`, basic slices, `.shape`, `.T` on matrices and `.reshape`.
Nothing is changed in place. Dtypes are named as in NumPy, with "bfloat16" from ml_dtypes.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import numpy.typing as npt

Array: TypeAlias = Any
Host: TypeAlias = npt.NDArray[Any]
Params: TypeAlias = dict[str, Array]
# From the cotangents of some outputs to the gradients of all inputs.
Pullback: TypeAlias = Callable[[Params], Params]

CAUSAL = "causal"


def takes_cpu_path(device: str) -> bool:
    """With MLXCLUSTER_AS_GPU=1 a CPU runs a GPU's code, which can so be tested and counted."""
    return device == "cpu" and os.environ.get("MLXCLUSTER_AS_GPU") != "1"


class Arrays(Protocol):
    """Operations on one framework's arrays, on one device."""

    name: str
    device: str
    as_cpu: bool  # Whether to run the code that is tuned for a CPU. See `takes_cpu_path`.

    def asarray(self, host: Host) -> Array:
        """Put host data on the device, perhaps sharing its memory. float64 becomes float32."""

    def adopt(self, host: Host) -> Array:
        """As `asarray`, but float64 is kept where the device has it."""

    def staging(self, elements: int, dtype: str) -> tuple[Host, Callable[[], Array]]:
        """A host buffer to fill, and a function that makes it an array, if possible uncopied."""

    def to_host(self, x: Array) -> Host:
        """The evaluated, contiguous bytes of `x`: a view where `x` already is in host memory."""

    def eval(self, *pytrees: Any) -> None:
        """Finish the computations behind these arrays, where the framework defers them."""

    def launch(self, *pytrees: Any) -> None:
        """As `eval`, but a GPU computes them while Python goes on."""

    def download(self, arrays: Params) -> Callable[[], dict[str, Host]]:
        """Launch these and their copy to the host. The result waits for them, and nothing later."""

    def channels_first(self, model: Any) -> dict[str, tuple[int, ...]]:
        """The axes that bring a module's parameters to torch's layouts, for those that differ."""

    def dtype(self, x: Array) -> str: ...
    def astype(self, x: Array, dtype: str) -> Array: ...
    def zeros(self, shape: Sequence[int], dtype: str = "float32") -> Array: ...
    def arange(self, stop: int) -> Array: ...
    def concat(self, xs: Sequence[Array], axis: int = 0) -> Array: ...
    def transpose(self, x: Array, axes: Sequence[int]) -> Array: ...

    def unstack(self, x: Array) -> Sequence[Array]:
        """Its rows. Indexing would give each row's gradient the size of all of `x`."""

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        """Select along `axis` by a vector of indices."""

    def take_along(self, x: Array, indices: Array) -> Array:
        """Select along the last axis, by other indices in each row."""

    def where(self, condition: Array, x: Array, y: Array | float) -> Array: ...
    def minimum(self, x: Array, y: Array) -> Array: ...
    def clip(self, x: Array, low: float, high: float) -> Array: ...
    def exp(self, x: Array) -> Array: ...
    def expm1(self, x: Array) -> Array: ...
    def log(self, x: Array) -> Array: ...
    def sqrt(self, x: Array) -> Array: ...
    def sum(self, x: Array, axis: int | None = None) -> Array: ...

    # These work along the last axis.
    def argmax(self, x: Array) -> Array: ...
    def sort(self, x: Array) -> Array: ...
    def cumsum(self, x: Array) -> Array: ...
    def logsumexp(self, x: Array) -> Array: ...
    def softmax(self, x: Array) -> Array: ...


class Autodiff(Protocol):
    """Reverse-mode differentiation of pure functions, as in MLX and JAX."""

    # Traces a pure function of arrays, once for each set of shapes, and fuses its kernels. None
    # where the framework runs each operation as it is called.
    compile: Callable[[Callable[..., Any]], Callable[..., Any]] | None

    def stop_gradient(self, x: Array) -> Array: ...

    def value_and_grad(
        self, f: Callable[[Params], tuple[Array, Params]], params: Params
    ) -> tuple[tuple[Array, Params], Params]:
        """`(value, extras), gradients` of `f(params) -> (scalar, extras)`. Unused ones get 0."""

    def vjp(
        self,
        f: Callable[..., Sequence[Array]],
        primals: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> tuple[list[Array], list[Array]]:
        """The outputs of `f(*primals)`, and the cotangents pulled back to each primal."""

    def with_pullback(
        self, f: Callable[[Params], Params], inputs: Params
    ) -> tuple[Params, Pullback]:
        """`f(inputs)` now, and its backward pass later, as `jax.vjp`.

        The pullback is called once, with the cotangents of any of the outputs. Other passes may
        begin and end in between.
        """

    def inference(self) -> AbstractContextManager[object]:
        """Turns off gradient tracking. Arrays made inside must never need a gradient."""


class Device(Protocol):
    """What a framework knows of its device, and its global state there."""

    # Records a function's kernels on these inputs. The result launches them on others of the same
    # shapes, and is None if the function needs the host. None itself where there are no graphs.
    capture: Callable[[Callable[..., Array], Sequence[Array]], Callable[..., Array] | None] | None

    def fast_bfloat16(self) -> bool:
        """Whether this device multiplies faster in bfloat16 than in float32."""

    def seed(self, seed: int) -> None:
        """Seed the framework's own generator, from which a user's modules draw."""


class Layers(Protocol):
    """Fused layers. Features are on the last axis, as in MLX; weights have torch's layouts."""

    def log_softmax_at(self, x_nv: Array, indices_n1: Array) -> Array:
        """Each row's log-probability of one index."""

    def relu(self, x: Array) -> Array: ...

    def gelu(self, x: Array) -> Array:
        """The approximation by tanh, which GPT-2 was trained with."""

    def swiglu(self, gate: Array, x: Array) -> Array:
        """`gate * sigmoid(gate) * x`."""

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array: ...
    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array: ...

    def batch_norm(
        self, x_nhwc: Array, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array, Array]:
        """Normalized by the batch, with its mean and unbiased variance as float32 constants."""

    def conv2d(self, x_nhwc: Array, weight_oihw: Array, stride: int, padding: int) -> Array: ...
    def max_pool(self, x_nhwc: Array, size: int, stride: int, padding: int) -> Array: ...

    def attention(
        self,
        q_bhtd: Array,
        k_bhsd: Array,
        v_bhsd: Array,
        mask: Any = CAUSAL,
        scale: float | None = None,
        sinks_h: Array | None = None,
    ) -> Array:
        """Neighbouring query heads share a key head where there are fewer of those.

        `mask` is added to the scores: as (t, s), or for one position as (b, 1, 1, s). With CAUSAL,
        the queries are the last positions.
        """


class Backend(Arrays, Autodiff, Device, Layers, Protocol):
    """A framework that can train. NumPy has only `Arrays`."""
