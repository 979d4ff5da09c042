"""Parsing lists and objects that JSON, pandas or NumPy printed into a text cell."""

import ast
import json
import re
import warnings
from typing import Any

# Strings come first, so that nothing inside one is taken for syntax.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<string>'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*")"""
    r"|(?P<gap>(?<=\})\s+(?=\{))"
    r"|(?P<nan>\bnan\b)"
    r"|\barray(?=\()"
    r"|,\s*dtype=(?:\w+|'[^']*')",
    re.DOTALL,
)


def parse_printed(text: str) -> Any:
    """The value, or None if the text is no literal. Nothing in it is run."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's remarks on unknown escapes.
            return ast.literal_eval(_NUMPY_SYNTAX.sub(_as_python, text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _as_python(match: re.Match[str]) -> str:
    """NumPy puts no comma between objects, and writes inner lists as `array([...], dtype=...)`."""
    if match["gap"]:
        return ", "
    if match["nan"]:
        return "None"
    return match["string"] or ""
