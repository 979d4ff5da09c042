"""What a framework supplies of a language model. All else in this package is written once."""

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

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
        try:
            _import(backend, "weights").check_loads(folder)
            errors[library] = None
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            errors[library] = first_line(error)
    return errors


def check_torch_version() -> None:
    """transformers replaces its models by dummies if torch is too old for it."""
    from transformers.utils import is_torch_available

    if not is_torch_available():
        torch, transformers = map(importlib.metadata.version, ("torch", "transformers"))
        raise InputError(
            f"torch {torch} is too old for transformers {transformers}. Run: pip install --upgrade "
            "torch. On a Jetson, install a CUDA build of torch 2.6 or later for your JetPack."
        )


def side_of(xp: Backend, module: str) -> ModuleType:
    """That module of this backend's package."""
    return _import(xp.name, module)


def _import(backend: str, module: str) -> ModuleType:
    if backend == "torch":
        check_torch_version()
    try:
        return importlib.import_module(f"mlxcluster.backends.{backend}.{module}")
    except ModuleNotFoundError as error:
        package = (error.name or "").replace("_", "-")
        raise InputError(f"{backend} ranks need {package}. Run: pip install {package}") from error
