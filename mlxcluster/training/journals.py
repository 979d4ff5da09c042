"""Syncing one folder's journals to another's, whether they lag behind or have diverged.

A line of metrics holds its step's duration, so two sides never write the same line. The first that
differs marks the fork. The other journals are long, and only what follows the fork is sent.
"""

import contextlib
import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

from mlxcluster.collectives import Group
from mlxcluster.training import transfer
from mlxcluster.training.run_folder import JOURNALS, METRICS, ROLLOUTS, VALIDATION, RunFolder

# Two journals that agree in length and in this much of their end are taken to be the same.
TAIL_BYTES = 1 << 12


class _Patch(NamedTuple):
    """What a journal holds from byte `start` on."""

    start: int
    text: IO[bytes]


def give(group: Group, folder: RunFolder, rank: int) -> None:
    for path in (folder.path / journal for journal in JOURNALS):
        size, digest = transfer.hear(group, rank)
        start = size if _digest(path, size) == digest else 0
        transfer.tell(group, [rank], start)
        transfer.send(group, [rank], path, start)


def take(group: Group, folder: RunFolder, source: int) -> int | None:
    """Receive the journals. Returns the last common step, if this folder had diverged after it.

    Nothing is changed until all has arrived, since the source may be lost meanwhile.
    """
    with contextlib.ExitStack() as drafts:

        def fetch(journal: str, size: int) -> _Patch:
            transfer.tell(group, [source], [size, _digest(folder.path / journal, size)])
            text = drafts.enter_context(tempfile.TemporaryFile(dir=folder.path))
            start = transfer.hear(group, source)
            transfer.receive(group, source, text)
            return _Patch(start, text)

        last = folder.last(METRICS)
        common = last["step"] if last else -1
        metrics = fetch(METRICS, size := folder.size_up_to(METRICS, common))
        if has_forked := metrics.start < size:
            common = _last_in_common(folder.path / METRICS, metrics.text)
        patches = {
            ROLLOUTS: fetch(ROLLOUTS, folder.size_up_to(ROLLOUTS, common)),
            # Each side may have validated that step by itself.
            VALIDATION: fetch(VALIDATION, folder.size_up_to(VALIDATION, common - 1)),
            METRICS: metrics,
        }
        for journal, patch in patches.items():
            _apply(patch, folder.path / journal)
    return common if has_forked else None


def _last_in_common(path: Path, other: IO[bytes]) -> int:
    common = None
    other.seek(0)
    with path.open("rb") as file:
        for mine, theirs in zip(file, other, strict=False):
            if mine != theirs:
                break
            common = mine
    return json.loads(common)["step"] if common else -1


def _apply(patch: _Patch, path: Path) -> None:
    if patch.text.seek(0, 2) or path.exists():
        patch.text.seek(0)
        with path.open("ab") as file:
            file.truncate(patch.start)
            shutil.copyfileobj(patch.text, file)


def _digest(path: Path, size: int) -> str:
    """A hash of the bytes just before offset `size`."""
    tail = b""
    if path.exists():
        with path.open("rb") as file:
            file.seek(start := max(0, size - TAIL_BYTES))
            tail = file.read(size - start)
    return hashlib.sha256(tail).hexdigest()
