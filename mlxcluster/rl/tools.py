"""Tools: the functions that `--tools` names, their schemas, and their results as text."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from mlxcluster.data.calculator import calculator
from mlxcluster.errors import InputError, did_you_mean, first_line
from mlxcluster.paths import user_path
from mlxcluster.rl.calls import Outcome
from mlxcluster.rl.settings import NONE
from mlxcluster.user_code import IN_PROCESS, import_file, offered_function

Tool: TypeAlias = Callable[..., Any]

_IN_A_FILE = re.compile(r"(?P<file>.+\.py)(:(?P<name>\w+))?", re.IGNORECASE)


class Loaded(NamedTuple):
    spec: str  # Loads the same again, from any working folder.
    functions: list[Tool]
    file: Path | None = None


def load_callables(spec: str, flag: str) -> Loaded:
    """What `FILE.py[:name]` or a program's offer means."""
    if spec.startswith(IN_PROCESS):
        return Loaded(spec, [offered_function(spec.removeprefix(IN_PROCESS), flag)])
    if not (found := _IN_A_FILE.fullmatch(spec)):
        raise InputError(f"--{flag} {spec} names no Python file. Write FILE.py:name.")
    path, name = user_path(found["file"]).resolve(), found["name"]
    module = import_file(path, flag)
    if not name:
        return Loaded(str(path), _public_functions(module, path), path)
    if not callable(named := getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{path} has no function or class {name}.{did_you_mean(name, names)}")
    return Loaded(f"{path}:{name}", [named], path)


def load_tools(spec: str) -> Loaded:
    built_in: dict[str, list[Tool]] = {NONE: [], "calculator": [calculator]}
    return Loaded(spec, built_in[spec]) if spec in built_in else load_callables(spec, "tools")


def schemas_of(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """From type hints and docstrings, by the function that TRL's prompts go through."""
    from transformers.utils import get_json_schema

    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        name = getattr(tool, "__name__", repr(tool))
        if name in schemas:
            raise InputError(f"Two tools are called {name}. Rename one.")
        try:
            schemas[name] = get_json_schema(tool)
        except Exception as error:  # It raises several kinds, and evaluates the user's hints.
            raise InputError(
                f"The tool {name} cannot be described to the model: {first_line(error)}. Give it "
                "type hints and a docstring with Args:, or if it is no tool, start its name with _."
            ) from error
    return list(schemas.values())


def as_text(name: str, outcome: Outcome) -> str:
    """As in TRL: `str` of the result or of `{"error": ...}`, or the text of content blocks."""
    value: Any = outcome.value if outcome.error is None else {"error": str(outcome.error)}
    kinds = {_kind(block) for block in value} if isinstance(value, list) else set()
    if kinds and kinds <= {"text", "image"}:
        if "image" in kinds:
            raise InputError(f"{name} returned an image, and only text is supported. Return text.")
        value = "".join(str(block.get("text", "")) for block in value)
    try:
        text = str(value)
    except Exception as error:  # As for an integer of thousands of digits.
        text = str({"error": str(error)})
    # No tokenizer takes half of a surrogate pair.
    return text.encode(errors="replace").decode()


def _kind(block: Any) -> str:
    return str(block.get("type")) if isinstance(block, dict) else ""


def _public_functions(module: Any, path: Path) -> list[Tool]:
    """Those in `__all__`, or else those that it defines, but for rewards."""
    if hasattr(module, "__all__"):
        found = [getattr(module, name, None) for name in module.__all__]
    else:
        public = (value for name, value in vars(module).items() if not name.startswith("_"))
        found = [x for x in public if getattr(x, "__module__", None) == module.__name__]
    functions = [x for x in found if x and inspect.isfunction(inspect.unwrap(x))]
    if tools := [x for x in functions if not _is_a_reward(x)]:
        return list(dict.fromkeys(tools))
    raise InputError(f"{path} defines no public function. Name a class as {path.name}:Class.")


def _is_a_reward(function: Tool) -> bool:
    wanted = inspect.signature(function).parameters
    return any(name in wanted for name in ("completions", "completion_ids", "environments"))
