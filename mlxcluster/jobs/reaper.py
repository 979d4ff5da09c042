"""The process reaper, `python -m mlxcluster.jobs.reaper FOLDER`, under which a job runs.

It starts the processes in FOLDER/plan.json. When one fails or all have ended, when FOLDER/stop
appears, or when the worker dies, it kills all their descendants. On Linux it is a subreaper, so
that includes daemons. Elsewhere it covers their process groups and the descendants it has seen.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

GRACE_S = 3.0
_PR_SET_CHILD_SUBREAPER = 36


def main(folder: Path) -> None:
    plan = json.loads((folder / "plan.json").read_bytes())
    (folder / "plan.json").unlink()  # It holds the job's secret.
    reserved = folder / "exit.reserved"  # The disk may be full by the time the job ends.
    with contextlib.suppress(OSError):
        reserved.write_text("1", "utf-8")
    signal.signal(signal.SIGTERM, lambda number, frame: (folder / "stop").touch())
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    children: list[subprocess.Popen[bytes]] = []
    code = 0
    try:
        for own in plan["each"]:
            details = {"cwd": plan["cwd"], "env": plan["env"] | own, "start_new_session": True}
            children.append(subprocess.Popen(plan["command"], **details))
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        advice = " If it is yours, send it with --source, and run it as ./NAME." * is_missing
        print(f"Cannot run {plan['command'][0]}: {error.strerror}.{advice}", file=sys.stderr)
        code = 127 if is_missing else 126  # A shell's codes.
    # Imported only now, so that the job does not wait for psutil.
    from mlxcluster.cluster.launch.descendants import Descendants

    descendants = Descendants(os.getpid(), waited_for={child.pid for child in children})
    try:
        code = code or _watch(children, folder / "stop", plan["parent"], descendants.track)
    finally:
        descendants.kill(GRACE_S)
        for child in children if sys.platform == "darwin" else ():
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
    with contextlib.suppress(OSError):
        with reserved.open("r+", encoding="utf-8") as file:
            file.write(str(code))
            file.truncate()
        reserved.replace(folder / "exit")


def _watch(
    children: "list[subprocess.Popen[bytes]]", stop: Path, worker: int, track: Callable[[], None]
) -> int:
    import psutil

    began = time.monotonic()
    while not any(codes := [child.poll() for child in children]) and None in codes:
        # Windows gives an orphan no new parent, and a launcher may stand between the two.
        has_worker = psutil.pid_exists(worker) if os.name == "nt" else os.getppid() == worker
        if stop.exists() or not has_worker:
            return 1
        track()
        time.sleep(0.01 if time.monotonic() - began < 2 else 0.05)
    return next(filter(None, codes), 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
