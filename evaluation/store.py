"""An evaluation's folder, with a journal of generations and judgements that makes it resumable.

Each result is appended as it arrives, under a hash of its request. So the same command, run again,
finds its unfinished folder and requests only what is missing.
"""

import contextlib
import glob
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import filelock

from mlxcluster import disk
from mlxcluster.algorithms.fleet_predictor import FleetPredictor
from mlxcluster.command import Session
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.lm.fingerprint import matches
from mlxcluster.lm.source import read_json
from mlxcluster.paths import expanded

T = TypeVar("T")

FORMAT = 1
ROOT = Path("eval-rollouts")
IDENTITY, JOURNAL = "evaluation.json", "journal.jsonl"
SUMMARY, ROLLOUTS, REPORT = "summary.json", "rollouts.json", "report.html"
LOCK = ".lock"
# An identity has one of these.
_SUBJECTS = ("model", "set of summaries")


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Store:
    """Every rank knows which keys are done. Only the leader has the folder and the values."""

    def __init__(
        self, session: Session, folder: Path | None, entries: list[dict[str, Any]]
    ) -> None:
        self.folder = folder or Path()
        self.entries = entries
        self.values = {e["key"]: e["value"] for e in entries if e["value"] is not None}
        self._session = session

    def put(self, key: str, value: Any, **details: Any) -> None:
        """A value of None records an attempt that failed, and will be made again."""
        self.entries.append({"key": key, "value": value, **details})
        if value is not None:
            self.values[key] = value
        with self._writing(JOURNAL), (self.folder / JOURNAL).open("a", encoding="utf-8") as file:
            file.write(json.dumps(self.entries[-1]) + "\n")

    def write(self, name: str, text: str) -> None:
        with self._writing(name), disk.replacing(self.folder / name) as draft:
            draft.write_text(text, encoding="utf-8", errors="backslashreplace")

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ClusterError(
                f"Cannot write {self.folder / name}: {error.strerror}. Free some space, and run "
                "the same command again."
            ) from error

    def share_out(
        self,
        what: str,
        work: Mapping[str, T],
        batch_size: int,
        load: Callable[[], FleetPredictor],
        compute: Callable[[FleetPredictor, Sequence[T]], Sequence[Any]],
    ) -> None:
        """Do the missing work on all copies of a model, a batch each at a time.

        The batches are the same for any number of ranks.
        """
        group, display = self._session.group, self._session.display
        missing = group.gather_json([key for key in work if key not in self.values])[0]
        if not missing:
            return
        display.phase("loading the model")
        replica = (model := load()).replica
        copy, copies = replica.layout.copy_of(group.rank), len(replica.layout.rings)

        def batch_from(first: int) -> dict[str, Any]:
            mine = missing[first + (copy or 0) * batch_size :][:batch_size]
            values = compute(model, [work[key] for key in mine]) if mine else []
            return dict(zip(mine, values, strict=True))

        for first in range(0, len(missing), batch_size * copies):
            display.count(what, len(work) - len(missing) + first, len(work))
            for done in group.gather_json(replica.ring.lead(partial(batch_from, first)) or {}):
                for key, value in done.items() if group.rank == 0 else ():
                    self.put(key, value)
        display.count(what, len(work), len(work))


@contextlib.contextmanager
def open_store(
    session: Session, out: str | None, tag: str, identity: dict[str, Any]
) -> Iterator[Store]:
    """`identity` says what is evaluated. A folder that holds something else is refused."""
    session.group.agree(identity)
    if session.group.rank > 0:
        yield Store(session, None, [])
        return
    texts = {key: value for key, value in identity.items() if isinstance(value, str)}
    identity = json.loads(json.dumps({"format": FORMAT, **identity})) | texts  # A `Fingerprint`.
    folder = expanded(out) if out else _default_folder(tag, identity)
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _check_unused(folder, [LOCK])  # Locking may empty it.
            stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
        except filelock.Timeout:
            raise InputError(f"An evaluation is writing to {folder}. Pass a new --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}. Check --out.") from error
        _check_free(folder, identity)
        store = Store(session, folder, _read_journal(folder / JOURNAL))
        store.write(IDENTITY, json.dumps(identity, indent=2))
        store.write(JOURNAL, "".join(json.dumps(entry) + "\n" for entry in store.entries))
        yield store


def _default_folder(tag: str, identity: dict[str, Any]) -> Path:
    tag = re.sub(r"[^\w.-]+", "-", tag)
    for folder in sorted(ROOT.glob(f"{glob.escape(tag)}__*"), reverse=True):
        with contextlib.suppress(InputError):
            is_done = (folder / SUMMARY).exists() and not read_json(folder / SUMMARY).get(
                "incomplete"
            )
            if not is_done and _holds_an_evaluation(folder) and not _difference(folder, identity):
                return folder
    return disk.unused_path(ROOT / f"{tag}__{time.strftime('%Y%m%d-%H%M%S')}")


def _difference(folder: Path, identity: dict[str, Any]) -> str | None:
    """How the folder's identity differs. A part that is unset or has no results may change."""
    there = read_json(folder / IDENTITY)
    values = (entry["value"] for entry in _read_journal(folder / JOURNAL))
    if not any(isinstance(value, dict) and "score" in value for value in values):
        there["judge"] = None
    known = (key for key in there if key in identity or key in _SUBJECTS)
    given = (key for key in known if there[key] is not None)
    return next((key for key in given if not matches(there[key], identity.get(key))), None)


def _holds_an_evaluation(folder: Path) -> bool:
    with contextlib.suppress(InputError):
        there = read_json(folder / IDENTITY)
        return there.keys() >= {"format", "command"} and any(key in there for key in _SUBJECTS)
    return False


def _check_free(folder: Path, identity: dict[str, Any]) -> None:
    if not _holds_an_evaluation(folder):
        _check_unused(folder, [IDENTITY, SUMMARY, ROLLOUTS, REPORT, JOURNAL])
    elif differs := _difference(folder, identity):
        raise InputError(f"{folder} holds an evaluation with another {differs}. Pass a new --out.")


def _check_unused(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        if disk.has_content(folder / name):
            raise InputError(f"{folder / name} would be overwritten. Pass a new --out.")


def _read_journal(path: Path) -> list[dict[str, Any]]:
    """Without a line that a kill cut short."""
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            entries.append(json.loads(line))
    return entries
