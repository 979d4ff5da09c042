"""What a framework supplies of a language model. All else in this package is written once."""

import contextlib
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import psutil

from mlxcluster.arrays import Backend
from mlxcluster.errors import ClusterError, InputError, first_line, is_out_of_memory
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.weights import ModelBackend

_LIBRARIES = {"mlx": ("mlx-lm", "mlx_lm"), "torch": ("transformers", "transformers")}


def load_model(source: ModelSource, xp: Backend, dtype: str, *, frozen: bool) -> ModelBackend:
    """Its weights are NaN until they are loaded or set.

    A `frozen` model takes LoRA, but may keep its own weights where they cannot be set.
    """
    module = side_of(xp, "weights")
    with loading(source, xp):
        return module.LibraryModel(source, xp, dtype, frozen=frozen)


@contextlib.contextmanager
def loading(source: ModelSource, xp: Backend) -> Iterator[None]:
    """The libraries raise anything for a model that they cannot build or run."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, ClusterError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"The model {source.name} does not load on {xp.name}: {first_line(error)}. "
            "Check its files, or try the other --backend."
        ) from error


def load_errors(folder: Path, backends: Iterable[str]) -> dict[str, str | None]:
    """For each of their libraries that is installed, why it does not load the folder, or None."""
    errors: dict[str, str | None] = {}
    for backend in backends:
        library, package = _LIBRARIES[backend]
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
    return side_of(xp, "weights").free_device_bytes(xp) or psutil.virtual_memory().available


def side_of(xp: Backend, module: str) -> ModuleType:
    """That module of this backend's package."""
    try:
        return importlib.import_module(f"mlxcluster.backends.{xp.name}.{module}")
    except ModuleNotFoundError as error:
        package = (error.name or "").replace("_", "-")
        raise InputError(f"{xp.name} ranks need {package}. Run: pip install {package}") from error
