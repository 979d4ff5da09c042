"""A job's possible secrets: its variables, and passwords in the URLs of its command.

The store keeps a job until `gc`, and SQLite leaves deleted text in its files. So secrets are kept
beside it, in a file per job that only the queue's owner can read, and only until that job ends.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxcluster.errors import ClusterError
from mlxcluster.jobs.spec import Spec
from mlxcluster.passwords import masked


class SecretStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        paths = [path for path in folder.glob("*.json") if path.stem.isdecimal()]
        self._held: dict[int, dict[str, Any]] = {}
        for path in paths:
            try:
                self._held[int(path.stem)] = json.loads(path.read_bytes())
            except ValueError:  # Cut short by a crash, so its job was never accepted.
                path.unlink()

    @property
    def jobs(self) -> list[int]:
        return list(self._held)

    @staticmethod
    def public(spec: Spec) -> Spec:
        """The spec without its secrets, which may be stored and shown."""
        return replace(spec, command=[masked(word) for word in spec.command], variables={})

    def keep(self, job: int, spec: Spec) -> None:
        self.drop([job])  # The id of a submit that failed is given out again.
        if not spec.variables and self.public(spec).command == list(spec.command):
            return
        self._held[job] = {"command": spec.command, "variables": spec.variables}
        path = self._path(job)
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            path.touch(mode=0o600)
            with path.open("w", encoding="utf-8") as file:
                json.dump(self._held[job], file)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            self.drop([job])
            raise ClusterError(f"The queue cannot write {path}: {error.strerror}.") from error

    def whole(self, job: int, public: Spec) -> Spec:
        """As it was submitted, for the worker that runs it."""
        return replace(public, **self._held.get(job, {}))

    def drop(self, jobs: Iterable[int]) -> None:
        for job in jobs:
            if self._held.pop(job, None):
                with contextlib.suppress(OSError):  # The next start tries again.
                    self._path(job).unlink()

    def _path(self, job: int) -> Path:
        return self._folder / f"{job}.json"
