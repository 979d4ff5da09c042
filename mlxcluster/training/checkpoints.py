"""Checkpoints: folders `step-NNNNNN` that exist whole or not at all.

One is written under a hidden name, flushed to disk, and then renamed. Its manifest lists
every other file with its hash, so damage done later is noticed too.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mlxcluster.arrays.files import sha256_of
from mlxcluster.errors import InputError
from mlxcluster.paths import user_path
from mlxcluster.training.keeper import warn_if_left_behind
from mlxcluster.training.upgrade import upgraded

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"
MOMENTS_FILE = "optimizer.safetensors"
LATEST, BEST = "latest", "best"
PINNED = ".pinned"
_SCRATCH = (".draft", ".trash")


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
        """Its run folder. One that was copied out has none, whatever lies beside it."""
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
    found = (re.fullmatch(r"step-(\d+)", path.name) for path in run.glob("step-*"))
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


def newest_whole_step(run: Path) -> int | None:
    for step, path in reversed(saved_steps(run).items()):
        with contextlib.suppress(_Damaged):
            _verify(path)
            return step
    return None


def whole_after(checkpoint: Checkpoint) -> Path | None:
    """A later checkpoint of the same run that is not damaged."""
    for step, path in reversed(saved_steps(checkpoint.path.parent).items()):
        if step > checkpoint.manifest.step:
            with contextlib.suppress(_Damaged):
                _verify(path)
                return path
    return None


def write_checkpoint(
    run: Path, manifest: Manifest, fill: Callable[[Path], None], keep: int
) -> Path:
    """`fill` writes the tensors. Older checkpoints go only once this one is on disk."""
    final = run / name_of(manifest.step)
    draft, trash = (run / f"{x}-{os.getpid()}" for x in _SCRATCH)
    for leftover in (path for name in _SCRATCH for path in run.glob(f"{name}*")):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        draft.mkdir()
        fill(draft)
        files = sorted(path for path in draft.rglob("*") if path.is_file())
        hashes = {path.relative_to(draft).as_posix(): sha256_of(path) for path in files}
        content = {"format": FORMAT, **asdict(manifest), "files": hashes}
        (draft / MANIFEST).write_text(json.dumps(content, indent=2), encoding="utf-8")
        for path in [*draft.rglob("*"), draft]:
            _flush(path)
        trash.mkdir()
        if final.exists():  # A damaged one, which a resume went back from.
            final.rename(trash / final.name)
        draft.rename(final)
        link_latest(final)
        _flush(run)
        older = [path for step, path in saved_steps(run).items() if step <= manifest.step]
        for path in older[:-keep] if keep else ():
            if not (path / PINNED).exists() and path.resolve() != (run / BEST).resolve():
                path.rename(trash / path.name)
    finally:
        for leftover in (draft, trash):
            shutil.rmtree(leftover, ignore_errors=True)
    return final


def pin(path: Path) -> None:
    """If `path` is a checkpoint, keep its run from pruning it: another run builds on it."""
    folder = path.parent if path.name == "adapters" else path
    if (folder / MOMENTS_FILE).exists():
        with contextlib.suppress(OSError):
            (folder / PINNED).touch()


def link_latest(checkpoint: Path) -> None:
    link(LATEST, checkpoint)


def link(name: str, checkpoint: Path) -> None:
    latest, draft = checkpoint.with_name(name), checkpoint.with_name(f".{name}")
    try:
        if _original_of(latest):
            shutil.rmtree(latest)
        if sys.platform == "win32":  # Symbolic links need a privilege there; junctions do not.
            import _winapi

            with contextlib.suppress(FileNotFoundError):
                latest.rmdir()
            _winapi.CreateJunction(str(checkpoint.resolve()), str(latest))
        else:
            draft.unlink(missing_ok=True)
            draft.symlink_to(checkpoint.name)
            draft.replace(latest)
    except OSError as error:
        log.warning(f"Cannot link {latest} ({error.strerror}). It is {checkpoint.name}.")


def _original_of(path: Path) -> Path | None:
    """Where `latest` is a copy, made by a tool that follows links: the checkpoint it repeats."""
    if path.name == LATEST and path.resolve().name == LATEST:
        with contextlib.suppress(_Damaged):
            manifest = _verify(path)
            if _verify(original := path.with_name(name_of(manifest.step))) == manifest:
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
        return Manifest(**content | {"settings": upgraded(content["settings"])})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _Damaged(f"{MANIFEST} is missing or cannot be read") from error


def _flush(path: Path) -> None:
    if path.is_dir() and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
