"""Settings files: a flat YAML mapping whose keys are the flags' names."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from mlxcluster.errors import InputError, first_line
from mlxcluster.settings.schema import Nested

T = TypeVar("T")

FORMAT = 1
MAX_BYTES = 1 << 20


def to_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump({"format": FORMAT, **values}, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> dict[str, Any]:
    """Unchecked values by setting name. `max-tokens` and `Max_Tokens` both mean `max_tokens`."""
    root = parse_yaml(path, lambda raw: yaml.compose(raw, yaml.SafeLoader))
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines of the form `setting: value`.")
    values: dict[str, Any] = {}
    for key, node in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).strip().lstrip("-").lower().replace("-", "_")
        if name in values:
            raise InputError(f"{where}: {name} is set twice. Keep one.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            values[name] = Nested(key.start_mark.line + 1)
            continue
        scalars = [_scalar(item) for item in items]
        values[name] = scalars if isinstance(node, yaml.SequenceNode) else scalars[0]
    if (found := values.pop("format", str(FORMAT))) != str(FORMAT):
        raise InputError(f"{path} has format {found}, not {FORMAT}. Upgrade mlxcluster to read it.")
    return values


def _scalar(node: yaml.ScalarNode) -> str | None:
    """The text as typed, since only the setting knows whether `no` or `1e-4` is a string."""
    return None if node.tag.endswith(":null") else node.value


def parse_yaml(path: Path, parse: Callable[[bytes], T]) -> T:
    """Apply `parse` to a small file, and turn any failure into an InputError."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over 1 MiB, so it is not a settings file.")
        return parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It holds no-break spaces: retype them." * (b"\xc2\xa0" in path.read_bytes())
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.{hint}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}). Save it as UTF-8.") from error
