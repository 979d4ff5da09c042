"""A run's folder: its settings, its journals of JSON lines, and who may write there."""

import contextlib
import itertools
import json
import math
import mmap
import os
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from mlxcluster.errors import InputError
from mlxcluster.settings import to_yaml
from mlxcluster.training.checkpoints import (
    LATEST,
    Checkpoint,
    link_latest,
    name_of,
    saved_steps,
    whole_after,
)
from mlxcluster.training.keeper import LOCK, NAME, Keeper

CONFIG = "config.yaml"
METRICS, ROLLOUTS, VALIDATION = JOURNALS = ("metrics.jsonl", "rollouts.jsonl", "validation.jsonl")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def unused(cls, model_name: str, algo: str) -> "RunFolder":
        base = Path("checkpoints", Path(model_name).name, time.strftime(f"{algo}-%Y%m%d-%H%M%S"))
        names = itertools.chain([base], (Path(f"{base}-{n}") for n in itertools.count(2)))
        return cls(next(path for path in names if not path.exists()))

    @property
    def resume_command(self) -> str:
        return f"mlxcluster train -r {shlex.quote(str(self.path))}"

    def log_file(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def checkpoint_path(self, step: int) -> Path:
        return self.path / name_of(step)

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.run == self.path.resolve()

    def check_free(self, resume: Checkpoint | None) -> None:
        """Refuse a folder in which this run would overwrite anything of worth."""
        if resume and self.holds(resume):
            if newer := whole_after(resume):
                raise InputError(
                    f"{self.path} has gone on to {newer.name}. To branch off from "
                    f"{resume.path.name}, pass a new --out."
                )
            return
        has_steps = any("loss" in line for line in self.read(METRICS))
        if saved_steps(self.path) or has_steps:
            resume_it = f", or continue it with: {self.resume_command}" * bool(
                saved_steps(self.path)
            )
            raise InputError(f"{self.path} holds another run. Pass a new --out{resume_it}")
        if not self.log_file(0).exists():  # With it, they are of a run that never took a step.
            for name in (CONFIG, LATEST, *JOURNALS):
                if (self.path / name).exists():
                    raise InputError(f"{self.path / name} would be overwritten. Pass a new --out.")

    @contextlib.contextmanager
    def claim(
        self, settings: Mapping[str, Any], resume: Checkpoint | None, keeper: Keeper | None = None
    ) -> Iterator[None]:
        """Hold the folder as its only writer, with the journals ending where the run starts."""
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.path / LOCK, timeout=0))
                self.check_free(resume)
                self._furnish(settings)
                self._take_history(resume)
                (self.path / NAME).unlink(missing_ok=True)
                if keeper:
                    keeper.sign(self.path)
            except filelock.Timeout:
                raise InputError(f"A run is writing to {self.path}. Pass a new --out.") from None
            except OSError as error:
                problem = error.strerror or error
                raise InputError(f"Cannot write to {self.path}: {problem}. Check --out.") from error
            yield

    def adopt(self, settings: Mapping[str, Any], held: contextlib.ExitStack) -> None:
        """Keep a folder for a run that is under way. Its last keeper, frozen, may hold the lock."""
        with contextlib.suppress(filelock.Timeout):
            held.enter_context(filelock.FileLock(self.path / LOCK, timeout=0))
        self._furnish(settings)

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

    def cut(self, journal: str, step: int) -> dict[str, Any] | None:
        """Drop the lines after that step's. Gives the one that is then the last."""
        line, end = self._last_up_to(journal, step)
        if (self.path / journal).is_file():
            os.truncate(self.path / journal, end)
        return line

    def _last_up_to(self, journal: str, step: float) -> tuple[dict[str, Any] | None, int]:
        """A line and where it ends. A journal may be long, so it is read from the back."""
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

    def _furnish(self, settings: Mapping[str, Any]) -> None:
        self.log_file(0).parent.mkdir(exist_ok=True)
        self.log_file(0).touch()
        self._replace(CONFIG, [to_yaml(settings)])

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

    def _replace(self, name: str, lines: Iterable[str]) -> None:
        draft = self.path / f".{name}"
        with draft.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
        draft.replace(self.path / name)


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
