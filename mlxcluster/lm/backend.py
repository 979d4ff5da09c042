"""What a framework supplies of a language model. All else in this package is written once."""

import importlib.util
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import psutil

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.errors import InputError, first_line, is_out_of_memory
from mlxcluster.lm.lora_targets import Layers, can_take_lora
from mlxcluster.lm.model_files import ModelFiles
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weights import Wanted

_LIBRARIES = {"mlx": ("mlx-lm", "mlx_lm"), "torch": ("transformers", "transformers")}


class LoraGate:
    """Scales LoRA's part token by token, so that one batch can hold the base model's too."""

    weights_n1: Array | None = None

    def __call__(self, x: Array, tokens: Array | None = None) -> Array:
        """`x` holds the n tokens in order along its leading axes, or else those at `tokens`."""
        if self.weights_n1 is None:
            return x
        if self.weights_n1.shape[0] == 1:  # One for all.
            return x * self.weights_n1.reshape(())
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

    def read(self, name: str) -> Host: ...
    def read_checkpoint(self, folder: Path) -> Callable[[str], Host]: ...
    def load_weights(self, names: Iterable[str]) -> None: ...
    def set_weights(self, weights: Params) -> None: ...
    def unset_weights(self, names: Iterable[str]) -> None: ...


def lora_layers(model: ModelBackend) -> Layers:
    """All the layers that can take LoRA."""
    layers: Layers = {**model.linears, **model.experts}
    return {path: shape for path, shape in layers.items() if can_take_lora(path)}


def load_model(
    source: ModelSource, xp: Backend, dtype: str, *, frozen: bool, only: Wanted | None = None
) -> ModelBackend:
    """A `frozen` model takes LoRA, but may keep its own weights where they cannot be set.

    With `only`, the other weights are never read, and are NaN.
    """
    module = side_of(xp, "model")
    try:
        return module.load(source, xp, dtype, frozen=frozen, only=only)
    except (Exception, SystemExit) as error:  # The libraries raise anything for a bad folder.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"The model {source.name} does not load on {xp.name}: {first_line(error)}. "
            "Check its files, or try the other --backend."
        ) from error


def load_errors(folder: Path) -> dict[str, str | None]:
    """For each installed library, why it does not load a model folder by itself, or None."""
    errors: dict[str, str | None] = {}
    for backend, (library, package) in _LIBRARIES.items():
        if not (importlib.util.find_spec(backend) and importlib.util.find_spec(package)):
            continue
        side = importlib.import_module(f"mlxcluster.backends.{backend}.weights")
        try:
            side.check_loads(folder)
            errors[library] = None
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            errors[library] = first_line(error)
    return errors


def free_bytes(xp: Backend) -> int:
    """How much memory this device has for a model."""
    return side_of(xp, "model").free_device_bytes(xp) or psutil.virtual_memory().available


def side_of(xp: Backend, module: str) -> ModuleType:
    """That module of this backend's package."""
    try:
        return importlib.import_module(f"mlxcluster.backends.{xp.name}.{module}")
    except ModuleNotFoundError as error:
        package = (error.name or "").replace("_", "-")
        raise InputError(f"{xp.name} ranks need {package}. Run: pip install {package}") from error
