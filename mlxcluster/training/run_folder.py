"""A run's folder: its settings, its journals of JSON lines, and who may write there."""

import contextlib
import json
import logging
import math
import mmap
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from mlxcluster import disk
from mlxcluster.cluster.telemetry import registry
from mlxcluster.errors import InputError
from mlxcluster.settings import read_yaml, to_yaml
from mlxcluster.training.checkpoints import (
    BEST,
    LATEST,
    Checkpoint,
    link_latest,
    may_link,
    name_of,
    newest_whole_step,
    relink_best,
    saved_steps,
)
from mlxcluster.training.lease import LOCK, NAME, WriterLease
from mlxcluster.training.resuming import resume_command

log = logging.getLogger(__name__)

CONFIG = "config.yaml"
METRICS, ROLLOUTS, VALIDATION = JOURNALS = ("metrics.jsonl", "rollouts.jsonl", "validation.jsonl")
_ALWAYS_SAVED = (b"format", b"keep_checkpoints")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._is_locked = path, False

    @classmethod
    def unused(cls, model_name: str, algo: str) -> "RunFolder":
        base = Path("checkpoints", Path(model_name).name, time.strftime(f"{algo}-%Y%m%d-%H%M%S"))
        return cls(disk.unused_path(base))

    def resume_command(
        self, ranks: int | None = None, steps: int | None = None, *, parallel: str | None = None
    ) -> str:
        """`ranks` is how many are left, by default those of the last step. `steps` is a total."""
        saved = {}
        with contextlib.suppress(InputError):
            saved = read_yaml(self.path / CONFIG)
        saved["parallel"] = parallel or saved.get("parallel")  # What auto chose is not stored.
        sizes = (line["world_size"] for line in self.read(METRICS) if "world_size" in line)
        return resume_command(self.path, saved, ranks or [1, *sizes][-1], steps)

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def checkpoint_path(self, step: int) -> Path:
        return self.path / name_of(step)

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.run == self.path.resolve()

    def check_free(self, resume: Checkpoint | None, *, keep_best: bool = False) -> None:
        """Refuse a folder in which this run would overwrite anything of worth."""
        is_resumed = resume is not None and self.holds(resume)
        if resume and is_resumed:
            if newer := newest_whole_step(self.path, after=resume.manifest.step):
                raise InputError(
                    f"{self.path} has gone on to {name_of(newer)}. To branch off from "
                    f"{resume.path.name}, pass a new --out."
                )
        elif saved_steps(self.path):
            raise InputError(
                f"{self.path} holds another run. Pass a new --out, or continue it with: "
                f"{self.resume_command()}"
            )
        elif any("loss" in line for line in self.read(METRICS)):
            raise InputError(f"{self.path} holds another run. Pass a new --out.")
        links = [LATEST] * (not is_resumed) + [BEST] * keep_best
        in_the_way = [name for name in links if not may_link(self.path / name)]
        if in_the_way := self._foreign_files(is_resumed=is_resumed) + in_the_way:
            raise self._would_overwrite(in_the_way[0])

    @contextlib.contextmanager
    def claim(
        self,
        settings: Mapping[str, Any],
        resume: Checkpoint | None,
        lease: WriterLease | None = None,
    ) -> Iterator[None]:
        """Hold the folder as its only writer, with the journals ending where the run starts."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if disk.has_content(self.path / LOCK):  # Locking may empty it.
                    raise self._would_overwrite(LOCK)
                stack.enter_context(filelock.FileLock(self.path / LOCK, timeout=0))
                self._is_locked = True
                self.check_free(resume, keep_best=settings.get("keep_best", False))
                self._furnish(settings)
                self._take_history(resume)
                (self.path / NAME).unlink(missing_ok=True)
                if lease:
                    lease.write(self.path)
            except filelock.Timeout:
                raise InputError(f"A run is writing to {self.path}. Pass a new --out.") from None
            except OSError as error:
                problem = error.strerror or error
                raise InputError(f"Cannot write to {self.path}: {problem}. Check --out.") from error
            yield

    def adopt(self, settings: Mapping[str, Any], held: contextlib.ExitStack) -> None:
        """Become the writer of a folder, for a run that is under way."""
        self.lock_if_free(held)
        self._furnish(settings)

    def lock_if_free(self, held: contextlib.ExitStack) -> None:
        """Take the file lock if it is free. A frozen former writer holds it until it exits."""
        if not self._is_locked:
            with contextlib.suppress(filelock.Timeout):
                held.enter_context(filelock.FileLock(self.path / LOCK, timeout=0))
                self._is_locked = True

    def append(self, journal: str, lines: Iterable[Mapping[str, Any]]) -> None:
        if text := "".join(map(_json_line, lines)):
            with (self.path / journal).open("a", encoding="utf-8", newline="") as file:
                file.write(text)

    def read(self, journal: str) -> Iterator[dict[str, Any]]:
        """A journal's lines, without one that a kill cut short."""
        if not (self.path / journal).is_file():
            return
        with (self.path / journal).open("rb") as file:
            yield from filter(None, map(_parse, file))

    def last(self, journal: str) -> dict[str, Any] | None:
        return self._last_up_to(journal, math.inf)[0]

    def size_up_to(self, journal: str, step: int) -> int:
        return self._last_up_to(journal, step)[1]

    def cut(self, journal: str, step: int) -> dict[str, Any] | None:
        """Truncate the journal after that step. Returns its new last line."""
        line, end = self._last_up_to(journal, step)
        if (self.path / journal).is_file():
            os.truncate(self.path / journal, end)
        return line

    def _last_up_to(self, journal: str, step: float) -> tuple[dict[str, Any] | None, int]:
        """The last line up to that step, and its end offset. The file is scanned backwards."""
        if not (path := self.path / journal).is_file() or not path.stat().st_size:
            return None, 0
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n") + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if (line := _parse(text[start:end])) and line["step"] <= step:
                    return line, end
                end = start
        return None, 0

    def _foreign_files(self, *, is_resumed: bool) -> list[str]:
        """Files with names that a run uses, but which no run wrote."""
        has_run = is_resumed or self.log_file(0).exists()  # Perhaps one that never took a step.
        has_run = has_run and _is_saved_config(self.path / CONFIG)
        is_ours = {
            CONFIG: has_run,
            **{journal: has_run and self._is_journal(journal) for journal in JOURNALS},
            NAME: WriterLease.of(self.path) is not None,
            LOCK: False,
        }
        return [x for x, ours in is_ours.items() if not ours and disk.has_content(self.path / x)]

    def _is_journal(self, name: str) -> bool:
        with contextlib.suppress(OSError), (self.path / name).open("rb") as file:
            # A kill may have cut its first line short.
            return b'{"step": '.startswith(file.read(9)) or any(self.read(name))
        return False

    def _would_overwrite(self, name: str) -> InputError:
        return InputError(f"{self.path / name} would be overwritten. Move it, or pass a new --out.")

    def _furnish(self, settings: Mapping[str, Any]) -> None:
        self.log_file(0).parent.mkdir(exist_ok=True)
        self.log_file(0).touch()
        self._replace(CONFIG, [to_yaml(settings)])
        if not registry.may_write_snapshot(picture := self.path / registry.IN_RUN_FOLDER):
            log.warning(f"{picture} is left alone, so this run's last dashboard is not kept there.")

    def _take_history(self, resume: Checkpoint | None) -> None:
        """Lines past the checkpoint are dropped, since those steps are about to be redone."""
        for journal in JOURNALS:
            if resume is None or resume.run is None:
                (self.path / journal).unlink(missing_ok=True)
                continue
            history = RunFolder(resume.run).read(journal)
            kept = (line for line in history if line["step"] <= resume.manifest.step)
            self._replace(journal, map(_json_line, kept))
        if resume and self.holds(resume):
            link_latest(resume.path)
            relink_best(self.path)

    def _replace(self, name: str, lines: Iterable[str]) -> None:
        with (
            disk.replacing(self.path / name) as draft,
            draft.open("w", encoding="utf-8", newline="") as file,
        ):
            file.writelines(lines)


def _is_saved_config(path: Path) -> bool:
    """Whether a run wrote this config. An empty one counts, as a power cut may leave it."""
    if not path.is_file():
        return False
    text = path.read_bytes()
    return not text or all(re.search(b"(?m)^%s: " % x, text) for x in _ALWAYS_SAVED)


def _parse(raw: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(line := json.loads(raw), dict) and "step" in line:
            return line
    return None


def _json_line(line: Mapping[str, Any]) -> str:
    """Strict JSON, which has no NaN, in ASCII, which every reader splits at the same places."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()
    }
    return json.dumps(finite) + "\n"
