"""`python -m mlxcluster.jobs.reaper FOLDER` runs a job's processes, and lets none stay behind.

It starts what FOLDER/plan.json says. When one of those fails or all have ended, when FOLDER/stop
appears, or when the worker dies, it ends everything that they started. On Linux that includes
daemons, which it adopts. Elsewhere, it is their process groups and whatever it has seen them start.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

GRACE_S = 3.0
_PR_SET_CHILD_SUBREAPER = 36


def main(folder: Path) -> None:
    plan = json.loads((folder / "plan.json").read_bytes())
    (folder / "plan.json").unlink()  # It holds the job's secret.
    signal.signal(signal.SIGTERM, lambda number, frame: (folder / "stop").touch())
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    children: list[subprocess.Popen[bytes]] = []
    seen: set[Any] = set()
    try:
        for own in plan["each"]:
            details = {"cwd": plan["cwd"], "env": plan["env"] | own, "start_new_session": True}
            children.append(subprocess.Popen(plan["command"], **details))
        code = _watch(children, folder / "stop", plan["parent"], seen)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        advice = " If it is yours, send it with --source, and run it as ./NAME." * is_missing
        print(f"Cannot run {plan['command'][0]}: {error.strerror}.{advice}", file=sys.stderr)
        code = 127 if is_missing else 126  # As a shell has it.
    finally:
        _end_all(children, seen)
    with contextlib.suppress(OSError):
        (folder / "exit").write_text(str(code), "utf-8")


def _watch(
    children: "list[subprocess.Popen[bytes]]", stop: Path, worker: int, seen: set[Any]
) -> int:
    import psutil  # Only now, so that the job does not wait for it.

    began = counted_at = time.monotonic()
    while not any(codes := [child.poll() for child in children]) and None in codes:
        # Windows gives an orphan no new parent, and a launcher may stand between the two.
        has_worker = psutil.pid_exists(worker) if os.name == "nt" else os.getppid() == worker
        if stop.exists() or not has_worker:
            return 1
        if (now := time.monotonic()) - counted_at > 1:
            counted_at = now
            _count(seen, children)
        time.sleep(0.01 if now - began < 2 else 0.05)
    return next(filter(None, codes), 0)


def _count(seen: set[Any], children: "list[subprocess.Popen[bytes]]") -> int:
    """Leaves in `seen` the descendants that are alive, and buries the adopted ones that are not."""
    import psutil

    seen.update(psutil.Process().children(recursive=True))
    for process in list(seen):
        with contextlib.suppress(psutil.Error, ChildProcessError):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                continue
            if all(process.pid != child.pid for child in children):
                process.wait(0)
        seen.discard(process)
    return len(seen)


def _end_all(children: "list[subprocess.Popen[bytes]]", seen: set[Any]) -> None:
    import psutil

    asked: set[Any] = set()
    began = time.monotonic()
    while _count(seen, children) and time.monotonic() < began + 5 * GRACE_S:
        for process in seen:
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > began + GRACE_S:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        time.sleep(0.01)
    for child in children if sys.platform == "darwin" else ():
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
