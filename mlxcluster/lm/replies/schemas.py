"""The little of JSON Schema that arguments without quotes need: which types a value may have."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from mlxcluster.errors import InputError

MAX_BRANCHES = 1000

Schema: TypeAlias = dict[str, Any]

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def type_name(value: Any) -> str:
    return _TYPES[type(value)]


def properties_of(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def types_of(schema: Any, root: Schema) -> set[str | None]:
    """None stands for any type."""
    kinds = (branch.get("type") for branch in branches(schema, root))
    try:
        return {kind if isinstance(kind, str) else None for kind in kinds}
    except InputError:
        return {None}


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The schema as alternatives of at most one type each."""
    waiting, followed = [schema], set()
    for schema in waiting:
        if len(waiting) > MAX_BRANCHES:
            raise InputError(f"A parameter may have at most {MAX_BRANCHES} alternatives.")
        rest = dict(schema) if isinstance(schema, dict) else {}
        union = next((x for x in ("anyOf", "oneOf") if isinstance(rest.get(x), list)), None)
        if isinstance(reference := rest.pop("$ref", None), str):
            if reference not in followed:
                waiting.append(_target(reference, root) | rest)
            followed.add(reference)
        elif union:
            options = rest.pop(union)
            waiting += [rest | option for option in options if isinstance(option, dict)]
        elif "const" in rest:
            yield rest | {"type": type_name(rest["const"])}
        elif isinstance(values := rest.pop("enum", None), list):
            waiting += [rest | {"const": value} for value in values]
        elif isinstance(rest.get("type"), list):
            waiting += [rest | {"type": kind} for kind in rest["type"]]
        else:
            yield rest


def _target(reference: str, root: Schema) -> Schema:
    """One that leads nowhere is kept under `allOf`, for llguidance to refuse."""
    found: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        found = found.get(step) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {"allOf": [{"$ref": reference}]}
