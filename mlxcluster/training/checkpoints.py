"""Checkpoints: folders `step-NNNNNN` that exist whole or not at all.

One is written under a hidden name, flushed to disk, and then renamed. Its manifest lists
every other file with its hash, so damage done later is noticed too, and so is a file that a user
has added. A checkpoint with such a file is never removed.
"""

import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from mlxcluster import disk
from mlxcluster.arrays.files import sha256_of
from mlxcluster.errors import InputError, warn_once
from mlxcluster.paths import user_path
from mlxcluster.training.lease import warn_if_left_behind
from mlxcluster.training.upgrade import lora_targets, upgraded

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"
MOMENTS_FILE = "optimizer.safetensors"
LATEST, BEST = "latest", "best"
PINNED = ".pinned"
_DRAFT = "checkpoint"
_NAME = re.compile(r"step-(\d{6}|[1-9]\d{6,})")


@dataclass(frozen=True)
class Manifest:
    step: int
    data_position: int
    updates: int
    settings: dict[str, Any]
    fingerprints: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def run(self) -> Path | None:
        """The run folder that contains it, or None if it was copied out of one."""
        folder = self.path.parent
        has_history = (folder / "metrics.jsonl").is_file() or (folder / "logs/rank-0.log").is_file()
        is_run = has_history and (folder / "config.yaml").is_file()
        return folder if is_run and self.path.name == name_of(self.manifest.step) else None


def name_of(step: int) -> str:
    return f"step-{step:06d}"


class _Damaged(Exception):
    pass


def saved_steps(run: Path) -> dict[int, Path]:
    """A run folder's checkpoints, oldest first, whole or not."""
    found = (_NAME.fullmatch(path.name) for path in run.glob("step-*"))
    return dict(sorted((int(match[1]), run / match[0]) for match in found if match))


def find_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at `path`, or the newest whole one in the run folder there."""
    path = user_path(path).resolve()
    newest_first = [*reversed(saved_steps(path).values())]
    if not newest_first and (path / MANIFEST).exists():
        newest_first = [_original_of(path) or path]
    problems = []
    for candidate in newest_first:
        try:
            checkpoint = Checkpoint(candidate, _verify(candidate))
        except _Damaged as damage:
            problems.append(f"{candidate} is damaged: {damage}.")
        else:
            for problem in problems:
                log.warning(f"{problem} Going back to {candidate.name}.")
            warn_if_left_behind(candidate.parent)
            return checkpoint
    problem = problems[0] if problems else f"{path} holds no checkpoint."
    raise InputError(f"{problem} Pass a run folder, or one of its step-NNNNNN folders.")


def trained_with(path: Path) -> dict[str, Any]:
    """The settings of the checkpoint that `path` is, holds or lies in. Empty for a plain model."""
    path = user_path(path).resolve()
    folder = path.parent if path.name == "adapters" else path
    is_ours = saved_steps(folder) or (folder / MOMENTS_FILE).exists()
    return find_checkpoint(folder).manifest.settings if is_ours else {}


def newest_whole_step(run: Path, after: int = -1) -> int | None:
    for step, path in reversed(saved_steps(run).items()):
        if step > after:
            with contextlib.suppress(_Damaged):
                _verify(path)
                return step
    return None


def write_atomically(final: Path, fill: Callable[[Path], None]) -> list[str]:
    """Create a checkpoint's folder, whole or not at all. Returns the files that `fill` wrote."""
    with disk.draft_in(final.parent, _DRAFT) as draft:
        draft.mkdir()
        fill(draft)
        files = sorted(disk.names_in(draft))
        for path in [*draft.rglob("*"), draft]:
            disk.flush(path)
        _vacate(final, files)  # A damaged checkpoint of this step may be in the way.
        draft.rename(final)
    return files


def write_checkpoint(
    run: Path, manifest: Manifest, fill: Callable[[Path], None], keep: int
) -> Path:
    """`fill` writes the tensors. Older checkpoints are pruned only once this one is on disk."""

    def fill_with_manifest(draft: Path) -> None:
        fill(draft)
        paths = sorted(path for path in draft.rglob("*") if path.is_file())
        hashes = {path.relative_to(draft).as_posix(): sha256_of(path) for path in paths}
        content = {"format": FORMAT, **asdict(manifest), "files": hashes}
        disk.write_json(draft / MANIFEST, content, indent=2)

    final = run / name_of(manifest.step)
    disk.clear_drafts(run, and_all_of=_DRAFT)  # A stale writer must not finish.
    files = write_atomically(final, fill_with_manifest)
    link_latest(final)
    disk.flush(run)
    older = [path for step, path in saved_steps(run).items() if step <= manifest.step]
    for path in older[:-keep] if keep else ():
        is_best = os.path.realpath(path) == os.path.realpath(run / BEST)
        if not (path / PINNED).exists() and not is_best:
            prune(path, files)
    return final


def listed_files(checkpoint: Path) -> list[str]:
    """The files that its manifest lists. Empty if the manifest is damaged."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((checkpoint / MANIFEST).read_bytes())["files"])
    return []


def prune(checkpoint: Path, usual: Collection[str] = ()) -> None:
    """Remove it, unless it holds more than its manifest lists and its run's `usual` files."""
    if _is_all_ours(checkpoint, usual):
        with disk.draft_in(checkpoint.parent, _DRAFT) as trash:
            checkpoint.rename(trash)
    else:
        warn_once(log, f"{checkpoint} is kept, since it holds files that this run did not write.")


def _vacate(checkpoint: Path, usual: Collection[str] = ()) -> None:
    """Free a checkpoint's name: prune it, or rename it if it holds a user's files."""
    if _is_all_ours(checkpoint, usual):
        prune(checkpoint, usual)
    elif os.path.lexists(checkpoint):
        kept = disk.set_aside(checkpoint, "kept")
        log.warning(f"{checkpoint} held files that this run did not write. It is now {kept.name}.")


def pin(path: Path) -> None:
    """If `path` is a checkpoint, keep its run from pruning it: another run builds on it."""
    folder = path.parent if path.name == "adapters" else path
    if (folder / MOMENTS_FILE).exists():
        with contextlib.suppress(OSError):
            (folder / PINNED).touch()


def link_latest(checkpoint: Path) -> None:
    link(LATEST, checkpoint)


def link(name: str, checkpoint: Path) -> None:
    path = checkpoint.with_name(name)
    if not may_link(path):
        warn_once(
            log, f"{path} is not this run's, so it is left alone. See {checkpoint.parent}/step-*."
        )
        return
    try:
        if _original_of(path):
            prune(path)
        if sys.platform == "win32":  # Symbolic links need a privilege there; junctions do not.
            import _winapi

            path.unlink(missing_ok=True)
            _winapi.CreateJunction(str(checkpoint.resolve()), str(path))
        else:
            with disk.replacing(path) as draft:
                draft.symlink_to(checkpoint.name)
    except OSError as error:
        log.warning(f"Cannot link {path} ({error.strerror}). It is {checkpoint.name}.")


def may_link(path: Path) -> bool:
    """Whether `latest` or `best` is absent, our link, or what a copying tool made of our link."""
    with contextlib.suppress(OSError):
        target = path.parent / path.readlink()
        # A junction holds the path that its folder had when it was made.
        is_beside = sys.platform == "win32" or target.parent.samefile(path.parent)
        return is_beside and bool(_NAME.fullmatch(target.name))
    if path.is_file():
        with path.open(encoding="ascii", errors="replace") as file:
            return bool(_NAME.fullmatch(file.read(64)))
    return not os.path.lexists(path) or (bool(_original_of(path)) and _is_all_ours(path))


def relink_best(run: Path) -> None:
    """Make `best` a link again if it became a copy, which would not prevent pruning."""
    if original := _original_of(run / BEST):
        link(BEST, original)


def _is_all_ours(checkpoint: Path, usual: Collection[str] = ()) -> bool:
    ours = {*listed_files(checkpoint), *usual, MANIFEST, PINNED}
    return checkpoint.is_dir() and not checkpoint.is_symlink() and disk.names_in(checkpoint) <= ours


def _original_of(path: Path) -> Path | None:
    """If a copying tool turned `latest` or `best` into a folder: the checkpoint that it copies."""
    if path.name in (LATEST, BEST) and Path(os.path.realpath(path)).name == path.name:
        with contextlib.suppress(_Damaged):
            manifest = _verify(path)
            original = path.with_name(name_of(manifest.step))
            _verify(original)
            if (original / MANIFEST).read_bytes() == (path / MANIFEST).read_bytes():
                return original
    return None


def _verify(path: Path) -> Manifest:
    try:
        content = json.loads((path / MANIFEST).read_bytes())
        if (found := content.pop("format")) != FORMAT:
            raise InputError(f"{path} has format {found}, not {FORMAT}. Upgrade mlxcluster.")
        for name, sha256 in content.pop("files").items():
            if not (path / name).is_file() or sha256_of(path / name) != sha256:
                raise _Damaged(f"{name} is missing or has changed")
        content["settings"] = upgraded(content["settings"]) | lora_targets(
            content["settings"], path
        )
        return Manifest(**{field.name: content[field.name] for field in fields(Manifest)})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _Damaged(f"{MANIFEST} is missing or cannot be read") from error
