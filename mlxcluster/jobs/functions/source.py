"""A function as source, with what it uses of its file: imports, values, functions and classes.

So the rest of its file never runs on a worker, and it may as well come from a notebook. The
result is a list of steps that build a namespace, and `serve.py` takes them.
"""

import __future__

import ast
import dis
import functools
import inspect
import linecache
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mlxcluster.errors import Misuse
from mlxcluster.jobs.functions import values
from mlxcluster.jobs.functions.remote import Remote, remote

DECORATOR = "__remote__"
_INSTALLED = [Path(sysconfig.get_path(x)).resolve() for x in ("stdlib", "purelib", "platlib")]
_OURS = ("mlxcluster", "torch_compat", "evaluation", "applications")

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass
class FunctionSource:
    name: str
    steps: list[dict[str, Any]] = field(default_factory=list)
    # The user's own modules that it imports, and the top-level names of the other ones.
    modules: dict[str, Path] = field(default_factory=dict)
    packages: set[str] = field(default_factory=set)


def extract(function: Any) -> FunctionSource:
    return _Extractor(inspect.unwrap(function)).run(function)


def compiled(text: str, file: str, first_line: int) -> CodeType:
    """With its own line numbers, however far it was indented. Annotations are never evaluated."""
    is_indented = text[0] in " \t"
    tree = ast.parse(f"if 1:\n{text}" if is_indented else text, file)
    ast.increment_lineno(tree, first_line - 1 - is_indented)
    return compile(tree, file, "exec", __future__.annotations.compiler_flag, dont_inherit=True)


class _Extractor:
    def __init__(self, function: FunctionType) -> None:
        self._home, self._globals = function.__module__, function.__globals__
        self._found = FunctionSource(function.__name__)
        self._bound: dict[str, Any] = {}
        # Names that are needed only once a function is called. The rest must be bound before their
        # use.
        self._later: deque[tuple[str, Any, str]] = deque()
        self._attributes: set[str] = set()

    def run(self, function: Any) -> FunctionSource:
        self._bound[self._found.name] = function
        self._define(function)
        while self._later:
            self._bind(*self._later.popleft())
        for step in [step for step in self._found.steps if step.keys() == {"as", "module"}]:
            self._import_submodules(step["module"])
        return self._found

    def _bind(self, name: str, value: Any, user: str) -> None:
        if name in self._bound:
            if _plain(self._bound[name]) is not _plain(value):
                raise Misuse(f"{user} and a function that it uses mean two things by {name}.")
            return
        self._bound[name], plain = value, _plain(value)
        if isinstance(value, ModuleType):
            self._note_module(value.__name__)
            self._found.steps.append({"as": name, "module": value.__name__})
        elif isinstance(plain, FunctionType | type) and plain.__module__ == self._home:
            if plain.__name__ in (name, "<lambda>"):
                self._define(value, name)
            else:
                self._bind(plain.__name__, value, user)
                self._found.steps.append({"as": name, "same_as": plain.__name__})
        elif origin := _origin(value, name):
            self._note_module(origin[0])
            self._found.steps.append({"as": name, "module": origin[0], "member": origin[1]})
        else:
            try:
                values.outline(value, f"{name}, which {user} uses,", lambda _: None)
            except values.Unsendable as error:
                raise values.Unsendable(f"{error} Make it inside the function.") from None
            self._found.steps.append({"as": name, "value": value})

    def _define(self, value: Any, name: str = "") -> None:
        plain = _plain(value)
        node, lines, file = _source(plain, name)
        scope, first_line = {**self._globals, **_enclosed(plain)}, _first_line(node)
        text = "".join(_with_options_spelled_out(node, lines, scope, value)[first_line - 1 :])
        for used, is_needed_now in self._names(compiled(text, file, first_line)):
            if used in scope and not used.startswith("__"):
                task = used, scope[used], plain.__name__
                self._bind(*task) if is_needed_now else self._later.append(task)
        self._found.packages.update(_certain_imports(node))
        self._found.steps.append({"source": text, "file": file, "line": first_line})

    def _names(self, code: CodeType, runs_now: bool = True) -> Iterator[tuple[str, bool]]:
        own = set()
        self._attributes.update(code.co_names)
        for instruction in dis.get_instructions(code):
            if instruction.opname == "STORE_NAME":
                own.add(instruction.argval)
            elif instruction.opname == "IMPORT_NAME":
                self._note_inner_import(instruction.argval.partition(".")[0])
            elif (
                instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval not in own
            ):
                yield instruction.argval, runs_now
        for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
            is_called_later = inner.co_flags & inspect.CO_OPTIMIZED and inner.co_name[0] != "<"
            yield from self._names(inner, runs_now and not is_called_later)

    def _note_module(self, name: str) -> None:
        top = name.partition(".")[0]
        file = getattr(sys.modules.get(top), "__file__", None)
        places = [file] if file else list(getattr(sys.modules.get(top), "__path__", []))
        if places and top not in _OURS and not is_installed(path := Path(places[0]).resolve()):
            self._found.modules[top] = path.parent if path.name == "__init__.py" else path
        else:
            self._found.packages.add(top)

    def _note_inner_import(self, top: str) -> None:
        """Send a module beside the function's file, even if its import is conditional."""
        folder = Path(self._globals.get("__file__") or "notebook").resolve().parent
        for path in (folder / f"{top}.py", folder / top) if top and top not in _OURS else ():
            if (path.is_file() or any(path.glob("*.py"))) and not is_installed(path):
                self._found.modules[top] = path

    def _import_submodules(self, package: str) -> None:
        """`import a.b` binds only `a`."""
        for name in sorted(x for x in sys.modules.copy() if x.startswith(f"{package}.")):
            if set(name.removeprefix(f"{package}.").split(".")) <= self._attributes:
                self._found.steps.insert(0, {"maybe": name})


def _certain_imports(definition: Definition) -> Iterator[str]:
    """The packages that a function imports in its body, under no `if` or `try`."""
    for node in definition.body:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]


def _plain(value: Any) -> Any:
    """Without its decorators, which run again with its source."""
    is_wrapped = callable(value) and "__wrapped__" in getattr(value, "__dict__", ())
    return inspect.unwrap(value) if is_wrapped and not isinstance(value, type) else value


def is_installed(path: Path) -> bool:
    in_a_site = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_a_site) or any(map(path.is_relative_to, _INSTALLED))


def _origin(value: Any, name: str) -> tuple[str, str] | None:
    """The module and member by which `from ... import ...` gives this very object."""
    if isinstance(value, str | int | float | list | tuple | dict | None) or values.is_array(value):
        return None
    owners = [getattr(value, "__module__", None), type(value).__module__]
    owners += [type(getattr(value, "__self__", None)).__module__]
    for owner in (x for x in owners if isinstance(x, str) and x != "__main__"):
        for module in (owner.partition(".")[0], owner):
            for member in (getattr(value, "__name__", name), name):
                if getattr(sys.modules.get(module), str(member), None) is value:
                    return module, member
    return None


def _functions(plain: Any) -> list[FunctionType]:
    members = vars(plain).values() if isinstance(plain, type) else [plain]
    inner = (getattr(x, "__func__", None) or getattr(x, "fget", x) for x in members)
    return [x for x in map(_plain, inner) if isinstance(x, FunctionType)]


def _enclosed(plain: Any) -> Mapping[str, Any]:
    """Its closure variables, which become globals on the worker."""
    found = {}
    for function in _functions(plain):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            try:
                found[name] = cell.cell_contents
            except ValueError:  # Not assigned yet.
                continue
    return found


def _with_options_spelled_out(
    node: Definition, lines: list[str], scope: Mapping[str, Any], value: Any
) -> list[str]:
    """`@remote(target=flags.target)` must not make `flags` something to send."""
    lines = lines.copy()
    for decorator in node.decorator_list:
        name = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator)
        if scope.get(name) is remote or name.rpartition(".")[2] == "remote":
            options = value.public_options if isinstance(value, Remote) else {}
            start, end = decorator.lineno - 1, decorator.end_lineno or 0
            indent = lines[start].partition("@")[0]
            lines[start:end] = [f"{indent}@{DECORATOR}(**{options})\n", *"\n" * (end - start - 1)]
    return lines


def _first_line(node: Definition) -> int:
    return min(x.lineno for x in (node, *node.decorator_list))


def _source(plain: Any, name: str) -> tuple[Definition, list[str], str]:
    """Its definition, its file's lines up to the end of that, and its file."""
    if plain.__name__ == "<lambda>":
        raise Misuse(f"{name or 'This function'} is a lambda, which cannot be sent. Use def.")
    codes = [function.__code__ for function in _functions(plain)]
    home = getattr(sys.modules.get(plain.__module__), "__file__", None)
    for file, line in [*((x.co_filename, x.co_firstlineno) for x in codes), (home, None)]:
        lines = linecache.getlines(file) if file else []
        for node in reversed(_definitions("".join(lines)).get(plain.__name__, [])):
            if line is None or _first_line(node) <= line <= (node.end_lineno or 0):
                return node, lines[: node.end_lineno], str(file)
    raise Misuse(
        f"The source of {plain.__name__} cannot be found. Define it with def or class, in a file "
        "or a notebook."
    )


@functools.lru_cache(maxsize=16)
def _definitions(text: str) -> dict[str, list[Definition]]:
    found: dict[str, list[Definition]] = {}
    try:
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, Definition):
                found.setdefault(node.name, []).append(node)
    except SyntaxError:  # The file has been edited since.
        pass
    return found
