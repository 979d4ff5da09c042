"""Looking for a secret in all that was written."""

import contextlib
from pathlib import Path


def files_holding(secret, *folders):
    found = []
    for path in sorted(path for folder in folders for path in Path(folder).rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # A process may still be tidying up.
            if path.is_file() and secret in path.read_bytes():
                found.append(path)
    return found
