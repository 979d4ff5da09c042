"""A command's folder, which is kept until its outputs are safe, even if the worker dies.

commands/RUN.lock          held while a worker uses the folder
commands/RUN/holding.json  whose it is. A folder without one is left for its user.
commands/RUN/job/          the files that it was sent, and those that it wrote
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import filelock

from mlxcluster import disk
from mlxcluster.cluster.shipping import transfer
from mlxcluster.errors import ClusterError
from mlxcluster.jobs import files, state_folder, wire
from mlxcluster.jobs.contact import Contact
from mlxcluster.jobs.wire import Message

FORMAT = 1
NOTE = "holding.json"


@dataclass(frozen=True)
class CommandFolder:
    run: str
    key: str  # The job's key. Unlike its id, it is unique across queues.
    job: int
    attempt: int
    node: int
    working_folder: str

    @staticmethod
    def of(run: str) -> "CommandFolder | None":
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads((_folder_of(run) / NOTE).read_bytes()) | {"run": run}
            if note["format"] <= FORMAT:
                return CommandFolder(
                    **{field.name: note[field.name] for field in fields(CommandFolder)}
                )
        return None

    @property
    def folder(self) -> Path:
        return _folder_of(self.run)

    @property
    def here(self) -> Path:
        """Where the command runs."""
        return transfer.inside(self.folder / "job", self.working_folder)

    def notice(self, why: str) -> Message:
        """The notice that tells the queue of held outputs."""
        return asdict(self) | {"path": str(self.here / files.OUTPUTS), "why": why}

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Create and lock the folder. At the end it is released, unless it has outputs."""
        self.folder.parent.mkdir(exist_ok=True)
        with _locked(self.folder, timeout_s=30):
            try:
                self.folder.mkdir()
                note = json.dumps({"format": FORMAT, **asdict(self)})
                (self.folder / NOTE).write_text(note, "utf-8")
                (self.here / files.OUTPUTS).mkdir(parents=True)
                yield
            finally:
                if not self.has_outputs():
                    self.release()

    def has_outputs(self) -> bool:
        return (self.folder / NOTE).exists() and files.has_outputs(self.here)

    def release(self) -> None:
        """Remove it, unless it has outputs that cannot be sent."""
        with contextlib.suppress(OSError):
            if files.has_unsendable(self.here):
                (self.folder / NOTE).unlink()
                return
            with disk.draft_in(self.folder.parent) as trash:
                self.folder.rename(trash)


def unattended() -> list[CommandFolder]:
    """Unlocked folders with outputs. Those without, which killed workers left, are removed."""
    found = []
    disk.clear_drafts(root := state_folder() / "commands")
    for note in sorted(root.glob(f"[0-9a-f]*/{NOTE}")):
        with contextlib.suppress(OSError), _locked(note.parent, timeout_s=0):
            if command_folder := CommandFolder.of(note.parent.name):
                if command_folder.has_outputs():
                    found.append(command_folder)
                else:
                    command_folder.release()
    return found


def hand_over(queue: Contact, order: Message) -> None:
    """Connect to the queue, and serve a fetch the held outputs or their listing."""
    with contextlib.suppress(ClusterError, *wire.LOST), contextlib.closing(queue.call()) as link:
        wire.send(link, {"request": "hand_over", "nonce": order["nonce"]})
        try:
            if not (command_folder := CommandFolder.of(order["run"])):
                raise ClusterError("They have been removed.")
            bundle = files.collect(command_folder.here)
            listing = json.dumps(bundle.listing()).encode() if order["lists"] else b""
        except ClusterError as error:
            wire.send(link, {"error": str(error)})
        else:
            wire.send(link, {}, listing)
            transfer.serve(link, bundle.files, wire.ANSWER_S)


def _folder_of(run: str) -> Path:
    return transfer.inside(state_folder() / "commands", run)


@contextlib.contextmanager
def _locked(folder: Path, timeout_s: float) -> Iterator[None]:
    """A folder is used once, so its lock file may go as soon as anyone has had it."""
    path = folder.with_suffix(".lock")
    lock = filelock.FileLock(path, timeout=timeout_s, thread_local=False)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            path.unlink()
