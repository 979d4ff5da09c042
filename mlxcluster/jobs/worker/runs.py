"""What running a command and running a call share: files, processes, and how it can end."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from mlxcluster import paths, units
from mlxcluster.cluster import keys
from mlxcluster.cluster.launch.spec import THREAD_VARIABLES, default_threads
from mlxcluster.cluster.shipping import transfer
from mlxcluster.errors import ClusterError
from mlxcluster.jobs import contact, environment, wire
from mlxcluster.jobs.client import exchange
from mlxcluster.jobs.contact import Contact, NoAnswer
from mlxcluster.jobs.resources import Resources
from mlxcluster.jobs.spec import Spec
from mlxcluster.jobs.wire import Message
from mlxcluster.jobs.worker.outbox import Outbox
from mlxcluster.paths import NEUTRAL_FOLDER
from mlxcluster.transport.link import Link

# As GNU timeout has it.
TIMED_OUT = 124
CHUNK_BYTES = 1 << 16
# A transfer that breaks off this often has a lasting cause, such as a full disk.
MOST_BREAKS = 5
# Never inherited, even if a worker shares all else: they belong to it or to its launcher.
_NOT_PASSED_ON = (contact.CODE, paths.VARIABLE, "RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")


class Failed(Exception):
    """`reason` continues "Job 7 failed on HOST: it ..."."""

    def __init__(self, reason: str, exit_code: int = 1, **details: Any) -> None:
        self.failure = {"reason": reason, "exit_code": exit_code, **details}


@dataclass
class WorkerContext:
    folder: Path
    queue: Contact
    outbox: Outbox
    is_closing: threading.Event = field(default_factory=threading.Event)


class Run:
    def __init__(self, order: Message, context: WorkerContext, resources: Resources) -> None:
        self.id, self.spec = order["run"], Spec.of(order["spec"])
        self._order, self._context, self._resources = order, context, resources
        self._ending: Failed | None = None
        self._reaper: Reaper | None = None

    def outcome(self) -> tuple[Message | None, bytes]:
        """The failure if there was one, and a call's result."""
        try:
            return None, self._work()
        except Failed as error:
            return error.failure, b""
        except Exception as error:  # The queue must hear of every end.
            text = str(error) if isinstance(error, ClusterError | OSError) else repr(error)
            return Failed(f"could not be run: {text.rstrip('.')}.").failure, b""

    def stop(self, why: Failed | None = None) -> None:
        self._ending = self._ending or why or Failed("was stopped.")
        if reaper := self._reaper:
            reaper.stop()

    def output(self, stream: int, data: bytes) -> None:
        message = {"kind": "output", "run": self.id, "stream": stream}
        for start in range(0, len(data), CHUNK_BYTES):
            self._context.outbox.put(message, data[start : start + CHUNK_BYTES])

    def _work(self) -> bytes:
        raise NotImplementedError

    def _watch(self, reaper: "Reaper") -> contextlib.ExitStack:
        """Until the returned context exits, a stop or the timeout ends those processes."""
        self._reaper, stack = reaper, contextlib.ExitStack()
        stack.callback(setattr, self, "_reaper", None)
        if self._ending:
            reaper.stop()
        if limit_s := self.spec.timeout_s:
            late = Failed(f"ran past its timeout of {units.duration(limit_s)}.", TIMED_OUT)
            timer = threading.Timer(min(limit_s, threading.TIMEOUT_MAX), self.stop, [late])
            timer.daemon = True
            timer.start()
            stack.callback(timer.cancel)
        return stack

    def _fetch(self, folder: Path) -> None:
        listing = self._order["listing"]

        def fetch(link: Link) -> None:
            exchange(link, "inputs", {"job": self._order["job"], "places": list(listing["files"])})
            transfer.unpack(link, listing, folder, lambda _: None)
            wire.send(link, {})

        if listing["files"]:
            self._over_new_connection(fetch, lambda: bool(self._ending))
        if self._ending:
            raise self._ending

    def _over_new_connection(
        self, work: Callable[[Link], object], is_pointless: Callable[[], bool]
    ) -> bool:
        """Transfer files on a new connection, waiting for a queue that is away. True if done."""
        breaks = 0
        while not is_pointless() and not self._context.is_closing.is_set():
            try:
                with contextlib.closing(self._context.queue.call()) as link:
                    work(link)
                return True
            except (NoAnswer, *wire.LOST) as error:
                if (breaks := breaks + isinstance(error, wire.LOST)) > MOST_BREAKS:
                    raise
                time.sleep(0.5)
        return False

    def _environment(self) -> dict[str, str]:
        needs, has = self.spec.needs, self._resources
        shared = environment.inherited(os.environ)
        ours = {name: x for name, x in shared.items() if name not in _NOT_PASSED_ON}
        env = default_threads(has.cores // needs.processes) | ours
        if self.spec.threads:
            env |= dict.fromkeys(THREAD_VARIABLES, str(self.spec.threads))
        env |= {
            "PATH": os.pathsep.join(
                [str(Path(sys.executable).parent), env.get("PATH", os.defpath)]
            ),
            "PYTHONUNBUFFERED": "1",
            "MLXCLUSTER_HOME": str(keys.home().absolute()),
        }
        if needs.accelerator == "cpu" or (needs.gpus and has.cuda):
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            names = visible.split(",") if visible else [str(gpu) for gpu in range(has.gpus)]
            env["CUDA_VISIBLE_DEVICES"] = ",".join(names[gpu] for gpu in self._order["gpus"])
        return env | dict(self.spec.variables)


class Reaper:
    """A job's processes under `reaper.py`, which lets none outlive the job or the worker."""

    def __init__(
        self,
        folder: Path,
        cwd: Path,
        command: Sequence[str],
        env: Mapping[str, str],
        each: Sequence[Mapping[str, str]] = ({},),
        *,
        is_fed: bool = False,
    ) -> None:
        """`each` has a process's own variables. `folder` is removed when this is closed."""
        self.folder = folder
        folder.mkdir(exist_ok=True)
        plan = {
            "command": command,
            "cwd": str(cwd),
            "env": env,
            "each": each,
            "parent": os.getpid(),
        }
        (folder / "plan.json").write_text(json.dumps(plan), "utf-8")
        self.process = subprocess.Popen(
            [sys.executable, "-m", "mlxcluster.jobs.reaper", folder],
            stdin=subprocess.PIPE if is_fed else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=NEUTRAL_FOLDER,
            start_new_session=True,
        )
        self._copiers: list[threading.Thread] = []

    def copy(self, stream: int, to: Callable[[int, bytes], None]) -> None:
        pipe: IO[bytes] | None = self.process.stdout if stream == 1 else self.process.stderr
        assert pipe

        def copy() -> None:
            with pipe:
                while data := os.read(pipe.fileno(), CHUNK_BYTES):
                    to(stream, data)

        self._copiers.append(threading.Thread(target=copy, name="output", daemon=True))
        self._copiers[-1].start()

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            (self.folder / "stop").touch()

    def wait(self, is_held_up: Callable[[], bool] = bool) -> int:
        """The code of the first process that failed, negative for a signal."""
        code = self.process.wait()
        for copier in self._copiers:
            copier.join(5.0)  # A process that escaped the reaper could hold the pipe for ever.
            while copier.is_alive() and is_held_up():
                copier.join(5.0)
        with contextlib.suppress(OSError, ValueError):
            return int((self.folder / "exit").read_text("utf-8"))
        return code or 1

    def close(self) -> None:
        self.stop()
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
