"""The frameworks, their devices and their BLAS."""

import importlib.metadata
import importlib.util
import platform
import shutil
import sys
from collections.abc import Iterator

import numpy as np

from mlxcluster.arrays import Array, Backend, Params, capacity, choose_backend, load_backend
from mlxcluster.arrays.conformance import TOLERANCES, wrong_operations
from mlxcluster.backends.cpu.kernels import NoKernels, open_kernels
from mlxcluster.doctor import Finding
from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.backend import check_torch_version
from mlxcluster.optim import OptimizerSettings, make_optimizer

# A reference BLAS reaches about 4, and a tuned one over 10 on one core of a Raspberry Pi 5.
SLOW_GFLOPS = 8.0


def check_backends(device: str, *, self_test: bool) -> Iterator[Finding]:
    installed = [name for name in ("mlx", "torch") if importlib.util.find_spec(name)]
    for name in ("mlx", "torch"):
        if name == "mlx" and device not in ("auto", "cpu", "gpu") and "torch" in installed:
            continue  # The device is one of torch's.
        try:
            xp = load_backend(choose_backend(name), device)
        except InputError as error:
            needed = name in installed or not installed
            yield Finding(
                name, "not usable" if needed else "not installed", str(error) * needed, needed
            )
            continue
        yield from _describe(xp)
        if self_test:
            yield from self_test_of(xp)
    if sys.platform == "linux" and installed:
        yield _check_kernels()


def _describe(xp: Backend) -> Iterator[Finding]:
    version = importlib.metadata.version(xp.name)
    dtype = "bf16" if xp.fast_bfloat16() else "fp32"
    yield Finding(xp.name, f"{version} on {xp.device}, fastest in {dtype}", _device_advice(xp))
    gflops, fix = capacity.sustained_flops(xp, 768) / 1e9, ""
    if gflops < SLOW_GFLOPS:
        fix = "Close other programs, and check that OMP_NUM_THREADS is not set too low."
        if xp.name == "mlx" and sys.platform == "linux":
            fix = "MLX's own BLAS is slow. Run: apt install libopenblas0-pthread"
    yield Finding("  BLAS", f"{gflops:.0f} GFLOP/s in fp32", fix)
    if xp.name == "mlx" and not importlib.util.find_spec("mlx_lm"):
        yield Finding("  models", "mlx-lm is missing", "Run: pip install mlx-lm")
    if xp.name == "torch":
        found = importlib.import_module("mlxcluster.backends.torch.communicator").offer(xp.device)
        yield Finding("  collectives", found or "sockets, as this build has no torch.distributed")
        try:
            check_torch_version()
        except InputError as error:
            yield Finding("  models", "no language model loads", str(error), fatal=True)


def _device_advice(xp: Backend) -> str:
    if sys.platform == "darwin" and platform.machine() != "arm64":
        return (
            "If this is an Apple Silicon Mac, this Python runs under Rosetta. Install an arm64 one."
        )
    has_gpu = shutil.which("nvidia-smi") or "tegra" in platform.release()
    if xp.name == "torch" and has_gpu and not sys.modules["torch"].cuda.is_available():
        return "This torch cannot use the NVIDIA GPU. Install a CUDA build (on a Jetson, NVIDIA's)."
    return ""


def _check_kernels() -> Finding:
    try:
        kernels = open_kernels()
    except NoKernels as error:
        return Finding("kernels", "not built, so sampling on the CPU is slower", str(error))
    return Finding("kernels", f"built for this CPU, with vectors of {32 * kernels.lanes} bits")


def self_test_of(xp: Backend) -> Iterator[Finding]:
    fix = f"Upgrade {xp.name} or pass --device cpu, and please report this."
    try:
        for dtype in TOLERANCES:
            wrong = wrong_operations(xp, dtype)
            text = f"{dtype} is wrong in {', '.join(wrong)}" if wrong else f"{dtype} is right"
            yield Finding("  arrays", text, fix * bool(wrong), bool(wrong))
        failed = not (error := _training_error(xp)) < 1e-4
        text = f"a step of a tiny network is {error:.0e} from the same step in float64"
        yield Finding("  training", text, fix * failed, failed)
    except (RuntimeError, ValueError, TypeError) as raised:
        yield Finding("  self-test", first_line(raised), fix, fatal=True)


def _training_error(xp: Backend) -> float:
    """One SGD step of a two-layer classifier, against its gradient worked out by hand."""
    random, lr = np.random.RandomState(0), 0.1
    x, w1, w2 = (random.normal(size=shape) for shape in ((16, 8), (8, 12), (12, 3)))
    labels = np.eye(3)[random.randint(3, size=16)]
    hidden = np.maximum(x @ w1, 0)
    odds = np.exp(hidden @ w2)
    error = (odds / odds.sum(1, keepdims=True) - labels) / 16
    expected = {
        "w1": w1 - lr * x.T @ (error @ w2.T * (hidden > 0)),
        "w2": w2 - lr * hidden.T @ error,
    }

    def loss(params: Params) -> tuple[Array, Params]:
        before = xp.asarray(x) @ params["w1"]
        logits = xp.where(before > 0, before, 0.0) @ params["w2"]
        return (xp.sum(xp.logsumexp(logits)) - xp.sum(logits * xp.asarray(labels))) / 16, {}

    optimizer = make_optimizer(OptimizerSettings(optimizer="sgd"), xp)
    state = optimizer.init({"w1": xp.asarray(w1), "w2": xp.asarray(w2)})
    found = optimizer.apply(state, xp.value_and_grad(loss, state.params)[1], lr).params
    return float(np.max([abs(xp.to_host(found[name]) - w).max() for name, w in expected.items()]))
