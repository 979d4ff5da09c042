"""Keeping a Mac from sleeping while it works. Closing the lid still puts it to sleep."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Iterator


@contextlib.contextmanager
def staying_awake() -> Iterator[None]:
    """Does nothing where there is no `caffeinate`."""
    with contextlib.ExitStack() as stack:
        if program := shutil.which("caffeinate"):
            # With -w it also ends when this process is killed. The display may still sleep.
            command, quiet = [program, "-i", "-s", "-w", str(os.getpid())], subprocess.DEVNULL
            with contextlib.suppress(OSError):
                process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
                stack.callback(process.wait)
                stack.callback(process.kill)
        yield
