"""What a framework supplies of a language model. All else in this package is written once."""

import importlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import psutil

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.errors import InputError, first_line, is_out_of_memory
from mlxcluster.lm.lora_targets import Layers, can_take_lora, is_default_target
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weights import Wanted

Layer = Callable[[Array], Array]

_MODULES = {"mlx": "mlxcluster.backends.mlx.model", "torch": "mlxcluster.backends.torch.model"}


class LoraGate:
    """Scales LoRA's part token by token, so that one batch can hold the base model's too."""

    weights_n1: Array | None = None

    def __call__(self, x: Array, tokens: Array | None = None) -> Array:
        """`x` holds the n tokens in order along its leading axes, or else those at `tokens`."""
        if self.weights_n1 is None:
            return x
        weights = self.weights_n1 if tokens is None else self.weights_n1[tokens]
        return x * weights.reshape(*x.shape[:-1], 1)


class ModelBackend(Protocol):
    """A model as mlx-lm or transformers built it, with the members of `lm.weights.Weights`."""

    library: Any
    layers: list[Any]
    blocks: list[str]
    shapes: dict[str, tuple[int, ...]]
    files: ModelFiles

    # Inputs and outputs of every linear layer, by path.
    linears: dict[str, tuple[int, int]]
    # The number, inputs and outputs of each projection of routed experts, by path.
    experts: dict[str, tuple[int, int, int]]
    lora_gate: LoraGate
    # Given a path, `down` and `up`: that layer adds `x @ down.T @ up.T`, differentiably.
    set_lora: Callable[[str, Array, Array], None]
    # Where arrays are lazy and Python would keep the device waiting: starts to compute some.
    launch: Callable[..., None] | None

    def read(self, name: str) -> Host: ...
    def read_checkpoint(self, folder: Path) -> Callable[[str], Host]: ...
    def load_weights(self, names: Iterable[str]) -> None: ...
    def set_weights(self, weights: Params) -> None: ...
    def unset_weights(self, names: Iterable[str]) -> None: ...

    def forward(self, tokens_bt: Array, last: int) -> Array:
        """The library's own logits, for the `last` positions."""

    def advance(self, tokens_bt: Array, cache: Any) -> tuple[Array, Any]:
        """The next token's logits, and the cache to pass next time (at first, None)."""

    # The parts that `Stack` assembles.

    def module(self, path: str) -> Any:
        """A submodule, or None where there is none."""

    def weight(self, name: str) -> Array | None: ...
    def head(self, hidden_nd: Array) -> Array: ...

    def rotation(self, attention_path: str, positions_n: Array) -> Layer:
        """The rotary embedding at these positions, for arrays of (token, head, feature)."""

    def causal_attention(self, q_bhtd: Array, k_bhtd: Array, v_bhtd: Array) -> Array:
        """Where there are fewer queries than keys, they stand at the last positions."""

    def twin(self, *, compiled: bool) -> Any:
        """These parts on the arrays of its own `xp`, if those decode faster. Or else None.

        `compiled` allows one that only continues shared prompts, and may copy the weights.
        """

    def copy_for_twin(self, most_bytes: float) -> int:
        """Settle now whether `twin` may copy the weights, and give the bytes that it takes."""

    def use_threads(self, count: int) -> None:
        """Multiply on this many of the CPU's threads from now on."""


def adaptable(network: ModelBackend) -> dict[str, tuple[int, int]]:
    """The layers that take LoRA by default."""
    return {path: shape for path, shape in network.linears.items() if is_default_target(path)}


def lora_layers(network: ModelBackend) -> Layers:
    """All the layers that can take LoRA."""
    layers: Layers = {**network.linears, **network.experts}
    return {path: shape for path, shape in layers.items() if can_take_lora(path)}


def load_model(
    source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None = None
) -> ModelBackend:
    """A `frozen` network takes LoRA, but may keep its own weights where they cannot be set.

    With `only`, the other weights are never read, and are NaN.
    """
    module = _side(xp)
    try:
        return module.load(source, xp, dtype, frozen=frozen, only=only)
    except (Exception, SystemExit) as error:  # The libraries raise anything for a bad folder.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"The model {source.name} does not load on {xp.name}: {first_line(error)}. "
            "Check its files, or try the other --backend."
        ) from error


def free_bytes(xp: Backend) -> int:
    """How much memory this device has for a model."""
    return _side(xp).free_device_bytes(xp) or psutil.virtual_memory().available


def _side(xp: Backend) -> ModuleType:
    try:
        return importlib.import_module(_MODULES[xp.name])
    except ModuleNotFoundError as error:
        package = (error.name or "").replace("_", "-")
        raise InputError(f"{xp.name} ranks need {package}. Run: pip install {package}") from error
