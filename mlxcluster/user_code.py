"""A Python file that a flag names, such as a reward or a model."""

import contextlib
import importlib.util
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from mlxcluster.errors import InputError

# Opens the name of a function that a program passed to `mlxcluster.train`, and that no file has.
IN_PROCESS = "python:"

_offered: dict[str, Callable[..., Any]] = {}
_modules: dict[Path, ModuleType] = {}
_importing: list[Path] = []


def offer(name: str, function: Callable[..., Any]) -> str:
    """What a setting can call this function by, in this process."""
    names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
    free = next(x for x in names if _offered.setdefault(x, function) is function)
    return IN_PROCESS + free


def offered_function(name: str, flag: str = "reward") -> Callable[..., Any]:
    if name not in _offered:
        raise InputError(
            f"The function {name} existed only in the program that called mlxcluster.train(). "
            f"Call that again, or pass --{flag} file.py:function."
        )
    return _offered[name]


def in_process_specs(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The settings that name such a function, each with that name."""
    specs = [
        (x, spec) for x in ("reward", "tools", "environment") for spec in settings.get(x) or ()
    ]
    found = [(x, re.match(rf"([^=/\\:]+=)?{IN_PROCESS}(\w+)", spec)) for x, spec in specs]
    return [(setting, match[2]) for setting, match in found if match]


def adopt(path: Path, module: ModuleType) -> None:
    """Register a module that this process has already run, so that it is not imported again."""
    _modules[path] = module


def being_imported() -> Path | None:
    return _importing[-1] if _importing else None


def import_file(path: Path, role: str) -> ModuleType:
    """A file runs once, so that its tools, environments and rewards share its globals."""
    if path not in _modules:
        _modules[path] = _import(path, role)
    return _modules[path]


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


def _import(path: Path, role: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"mlxcluster_{role}_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"The {role} file {path} does not exist. Check --{role}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _importing.append(path)
    try:
        with _neighbours_first(path.parent):
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"The {role} file {path} does not load: {blame(error, path)}") from error
    finally:
        _importing.pop()
    return module


def blame(error: BaseException, path: Path) -> str:
    """The exception, and the last line of the user's file that it passed through."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
    return f"{type(error).__name__}: {error}" + (
        f" ({path.name}, line {lines[-1]})" if lines else ""
    )
