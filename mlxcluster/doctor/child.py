"""A function in a process of its own, so that a crash or a hang fails only one check."""

import faulthandler
import json
import pkgutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlxcluster.arrays.hardware import hardware_of
from mlxcluster.cluster.launch.supervisor import ProcessTree, describe_exit, wait_until
from mlxcluster.errors import ClusterError, first_line


class CheckFailed(ClusterError):
    """Its message may hold paths and names."""


class Outcome(NamedTuple):
    value: Any
    peak_bytes: int


class Child:
    def __init__(
        self,
        function: str,
        arguments: Sequence[Any],
        device: str,
        folder: Path,
        environment: Mapping[str, str],
        timeout_s: float,
    ) -> None:
        """`function` is `module:name`. Its arguments and its result are JSON.

        `device` is the one whose peak memory is measured.
        """
        self.folder, self._timeout_s = folder, timeout_s
        self._deadline = time.monotonic() + timeout_s
        call = json.dumps([function, arguments, device, timeout_s])
        (folder / "call.json").write_text(call, encoding="utf-8")
        with (folder / "output.txt").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", __spec__.name, str(folder)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
            )
        self._tree = ProcessTree(process, process.pid)

    @property
    def left_s(self) -> float:
        return max(0.01, self._deadline - time.monotonic())

    def output(self) -> str:
        return (self.folder / "output.txt").read_text("utf-8", errors="replace")

    def wait_for(self, is_ready: Callable[[], object]) -> None:
        wait_until(lambda: self._tree.poll() is not None or bool(is_ready()), self.left_s)
        if is_ready():
            return
        code = self._tree.poll()
        self.kill()
        if code is None:
            raise CheckFailed(f"It did not finish within {self._timeout_s:.0f} s")
        last_line = self.output().strip().rpartition("\n")[2]
        raise CheckFailed(f"It {describe_exit(code) if code else 'ended'}: {last_line}")

    def result(self) -> Outcome:
        self.wait_for(lambda: self._tree.poll() == 0)
        return Outcome(*json.loads((self.folder / "result.json").read_bytes()))

    def kill(self) -> None:
        self._tree.kill()
        self._tree.wait()


def run_command(*words: str) -> None:
    if code := pkgutil.resolve_name("mlxcluster.cli.main:main")(words):
        sys.exit(code)


def _main(folder: Path) -> None:
    function, arguments, device, timeout_s = json.loads((folder / "call.json").read_bytes())
    faulthandler.dump_traceback_later(timeout_s + 10, exit=True)  # In case the parent is killed.
    try:
        value = pkgutil.resolve_name(function)(*arguments)
    except Exception as error:
        sys.exit(f"\n{type(error).__name__}: {first_line(error)}")
    result = [value, hardware_of(device).peak_bytes()]
    (folder / "result.json").write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
