"""The paths that users type. On a node that joined, they lead to the copies that it was sent."""

import json
import os
from pathlib import Path

VARIABLE = "MLXCLUSTER_COPIES"
# The working folder of our helper processes, where no user's file shadows a module.
NEUTRAL_FOLDER = Path(__file__).parents[1]


def user_path(typed: str | Path) -> Path:
    copies = json.loads(os.environ.get(VARIABLE) or "{}")
    return expanded(copies.get(spelling(typed), typed))


def expanded(typed: str | os.PathLike[str]) -> Path:
    """With ~ expanded as a shell would. Unlike `user_path`, it is never mapped to a sent copy."""
    return Path(os.path.expanduser(typed))  # noqa: PTH111  (Path's raises for ~nobody)


def spelling(typed: str | Path) -> str:
    """A normalized path: the same for `./data/` and `data`, and on every system."""
    return Path(str(typed).replace("\\", "/")).as_posix()


def works_on_copies() -> bool:
    return VARIABLE in os.environ
