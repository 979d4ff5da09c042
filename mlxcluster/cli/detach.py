"""`--detach`: runs the same command in a session of its own, and waits until it has started."""

import codecs
import os
import shlex
import subprocess
import sys
import time

from mlxcluster.cli.logs import open_console
from mlxcluster.cli.streams import log_file
from mlxcluster.cluster.launch.supervisor import describe_exit
from mlxcluster.cluster.telemetry import registry
from mlxcluster.cluster.telemetry.registry import Snapshot
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.tui.progress import Progress

# A script that reports nothing counts as started once it has lasted this long.
SILENT_START_S = 3.0
# Windows has no sessions. These are DETACHED_PROCESS and CREATE_NEW_PROCESS_GROUP.
_OWN_CONSOLE = 0x8 | 0x200 if os.name == "nt" else 0


def detach(command: str, arguments: list[str]) -> None:
    """Start the command detached. Its first output is shown, such as a pairing code or an error."""
    try:
        path = log_file(time.strftime(f"%Y%m%d-%H%M%S-{command}-{os.getpid()}"))
    except OSError as error:
        problem = f"--detach cannot write {error.filename}: {error.strerror}."
        raise InputError(f"{problem} Set MLXCLUSTER_HOME to a folder of yours.") from error
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with path.open("ab") as log, path.open("rb") as written:
        process = subprocess.Popen(
            [sys.executable, "-m", "mlxcluster", command, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            start_new_session=True,
            creationflags=_OWN_CONSOLE,
        )
        code, run, interrupted = None, None, False
        while code is None and run is None:
            try:
                time.sleep(0.2)
                code, run = process.poll(), None if interrupted else _started(command, process.pid)
                print(decoder.decode(written.read()), end="", file=sys.stderr, flush=True)
            except KeyboardInterrupt:
                process.kill() if interrupted else process.terminate()
                interrupted = True
    if code is not None and code < 0:
        raise ClusterError(f"mlxcluster {command} {describe_exit(code)}")
    if code is not None or run is None:
        raise SystemExit(code)  # It has printed its own error.
    namesakes = [entry for entry, now in registry.live_runs() if now["name"] == run["name"]]
    name = shlex.quote(run["name"] if len(namesakes) < 2 else run["id"])
    Progress(open_console(0)).summary(
        {
            "Detached": f"{run['name']}, as process {process.pid}",
            "Out": str(path),
            "Next": f"mlxcluster dashboard {name}\nmlxcluster stop {name}",
        }
    )


def _started(command: str, pid: int) -> Snapshot | None:
    for _, run in registry.started_by(pid):
        lasted_s = run["written_at"] - run["started_at"]
        is_silent = command != "train" and run["state"] == "starting" and lasted_s > SILENT_START_S
        if is_silent or run["state"] in ("waiting", "running"):
            return run
    return None
