"""From a JSON Schema to a grammar, with the checks that llguidance does not make."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from mlxcluster.errors import InputError

MAX_OBJECTS, MAX_DEPTH = 2000, 64
# llguidance follows references by recursion, and a stack overflow would end the process.
MAX_DEPTH_THROUGH_REFERENCES = 600
# With unbounded white space, a model that is denied its token can write blanks until its limit.
_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
ANY_OBJECT = {"type": "object"}


def json_grammar(schema: dict[str, Any]) -> str:
    """A whole grammar, for a reply that is one JSON value."""
    return f"start: {json_rule(schema)}"


def json_rule(schema: dict[str, Any]) -> str:
    """A Lark expression for one JSON value. Raises `InputError`; `Grammars.check` finds more."""
    objects, depths = zip(*_objects(schema), strict=True)
    references = {each["$ref"] for each in objects if isinstance(each.get("$ref"), str)}
    documents = max(1, sum(isinstance(each.get("$id"), str) for each in objects))
    most_references = MAX_DEPTH_THROUGH_REFERENCES // (max(*depths, 1) * documents)
    if len(objects) > MAX_OBJECTS or len(references) > most_references:
        raise InputError(
            f"The schema is too large. It may have {MAX_OBJECTS} objects and, as deep as it is "
            f"nested, refer to {most_references} definitions."
        )
    if not _is_finite(schema, _endless(schema, references)):
        raise InputError("Unsatisfiable schema: it requires a value that contains itself.")
    return f"%json {json.dumps(schema | {'x-guidance': _OPTIONS})}"


def _objects(value: Any, depth: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    if depth > MAX_DEPTH:
        raise InputError(f"The schema is too large. It may be nested {MAX_DEPTH} deep.")
    if isinstance(value, dict):
        yield value, depth
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item, depth + 1)


def _endless(root: dict[str, Any], references: set[str]) -> set[str]:
    """The references that no finite value satisfies, found as a grammar's unproductive rules."""
    targets = {reference: _resolve(root, reference) for reference in references}
    endless = set(references)
    while finite := {each for each in endless if _is_finite(targets[each], endless)}:
        endless -= finite
    return endless


def _resolve(root: Any, reference: str) -> Any:
    """None unless it is a JSON pointer into the schema itself."""
    document, *path = unquote(reference).split("/")
    found = root if document == "#" else None
    for key in path:
        name = key.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found


def _is_finite(schema: Any, endless: set[str]) -> bool:
    """False only where that is certain. A malformed schema is left to llguidance."""
    if not isinstance(schema, dict):
        return True

    def field(name: str, kind: type) -> Any:
        return schema[name] if isinstance(schema.get(name), kind) else kind()

    needed = list(field("allOf", list))
    if schema.get("type") == "object":
        required = set(map(str, field("required", list)))
        needed += [part for name, part in field("properties", dict).items() if name in required]
    if schema.get("type") == "array" and field("minItems", int) > len(field("prefixItems", list)):
        needed.append(schema.get("items"))
    options = field("anyOf", list) or field("oneOf", list) or [True]
    return (
        field("$ref", str) not in endless
        and all(_is_finite(part, endless) for part in needed)
        and any(_is_finite(option, endless) for option in options)
    )
