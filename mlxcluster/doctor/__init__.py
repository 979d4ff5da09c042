"""Checks of a user's own machine, each problem with its fix."""

from typing import NamedTuple


class Finding(NamedTuple):
    topic: str
    text: str
    fix: str = ""
    # Whether it stops mlxcluster from working, rather than from working well.
    fatal: bool = False
