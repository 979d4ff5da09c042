"""A Python file that a flag names, such as a reward or a model."""

import contextlib
import functools
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from mlxcluster.errors import InputError


@contextlib.contextmanager
def _neighbours_first(folder: Path) -> Iterator[None]:
    """While a user's file loads, an `evaluation.py` beside it wins over our package."""
    clashes = [
        n
        for n in ("applications", "evaluation")
        if any(folder.glob(f"{n}.py")) or any(folder.glob(f"{n}/__init__.py"))
    ]
    ours = {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in clashes
    }
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.path.append(str(folder))
        sys.modules.update(ours)


@functools.cache
def import_file(path: Path, role: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"mlxcluster_{role}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The {role} file {path} does not exist. Check --{role}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with _neighbours_first(path.parent):
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"The {role} file {path} does not load: {blame(error, path)}") from error
    return module


def blame(error: BaseException, path: Path) -> str:
    """The exception, and the last line of the user's file that it passed through."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    return f"{type(error).__name__}: {error}" + (
        f" ({path.name}, line {lines[-1]})" if lines else ""
    )
