"""Running one call of a Python function, in an interpreter that stays warm for the next."""

import contextlib
import json
import shutil
import sys
import threading
import time

from mlxcluster.cluster.launch.supervisor import describe_exit
from mlxcluster.jobs.functions import pipe
from mlxcluster.jobs.resources import Resources
from mlxcluster.jobs.wire import Message
from mlxcluster.jobs.worker.runs import Failed, Reaper, Run, WorkerContext
from mlxcluster.paths import NEUTRAL_FOLDER

# An idle interpreter holds memory that no job has reserved.
IDLE_S = 10.0


class Interpreter:
    def __init__(self, key: str, reaper: Reaper, run: Run) -> None:
        self.key, self.reaper, self.run = key, reaper, run
        self.idle_since = 0.0
        reaper.copy(2, self._output)

    def call(self, arguments: bytes) -> tuple[Message, bytes] | None:
        """None if the process ended instead of answering."""
        asks, answers = self.reaper.process.stdin, self.reaper.process.stdout
        assert asks and answers
        with contextlib.suppress(OSError):
            pipe.write(asks, {}, arguments)
        while (reply := pipe.read(answers)) and "stream" in reply[0]:
            self._output(reply[0]["stream"], reply[1])
        return reply

    def close(self) -> None:
        for end in filter(None, (self.reaper.process.stdin, self.reaper.process.stdout)):
            with contextlib.suppress(OSError):
                end.close()
        self.reaper.close()

    def _output(self, stream: int, data: bytes) -> None:
        """Output goes to the call that is running."""
        self.run.output(stream, data)


class Interpreters:
    """A pool of idle interpreters, each with one function loaded."""

    def __init__(self) -> None:
        self._idle: list[Interpreter] = []
        self._lock = threading.Lock()

    def take(self, key: str) -> Interpreter | None:
        """If none fits, the oldest makes room for the one that is about to start."""
        with self._lock:
            fitting = [x for x in self._idle if x.key == key and x.reaper.process.poll() is None]
            if not (found := fitting[-1:] or self._idle[:1]):
                return None
            self._idle.remove(found[0])
        if fitting:
            return found[0]
        found[0].close()
        return None

    def put_back(self, interpreter: Interpreter) -> None:
        interpreter.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(interpreter)

    def retire_idle(self) -> None:
        with self._lock:
            while self._idle and time.monotonic() - self._idle[0].idle_since > IDLE_S:
                threading.Thread(target=self._idle.pop(0).close, daemon=True).start()

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for interpreter in idle:
            interpreter.reaper.stop()
        for interpreter in idle:
            interpreter.close()


class Call(Run):
    def __init__(
        self,
        order: Message,
        context: WorkerContext,
        resources: Resources,
        interpreters: Interpreters,
        arguments: bytes,
    ) -> None:
        super().__init__(order, context, resources)
        self._interpreters, self._arguments = interpreters, arguments

    def _work(self) -> bytes:
        order, spec = self._order, self.spec
        started_with = [order["gpus"], spec.threads, spec.needs.accelerator, spec.variables]
        key = json.dumps([order["listing"], *started_with])
        interpreter = self._interpreters.take(key) or self._start(key)
        interpreter.run = self
        with self._watch(interpreter.reaper):
            reply = interpreter.call(self._arguments)
        if self._ending or not reply:
            code = interpreter.reaper.wait()
            interpreter.close()
            raise self._ending or Failed(
                f"lost its process, which {describe_exit(code).rstrip('.')}."
            )
        self._interpreters.put_back(interpreter)
        if raised := reply[0].get("raised"):
            raise Failed(f"raised {raised['summary']}", raised=raised)
        return reply[1]

    def _start(self, key: str) -> Interpreter:
        folder = self._context.folder / self.id
        try:
            self._fetch(folder / "job")
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        command = [sys.executable, "-m", "mlxcluster.jobs.functions.serve", str(folder / "job")]
        reaper = Reaper(folder, NEUTRAL_FOLDER, command, self._environment(), is_fed=True)
        return Interpreter(key, reaper, self)
