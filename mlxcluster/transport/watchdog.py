"""A time limit on a call that keeps the GIL, so that no thread or signal handler can end it."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

# Its input closes when the block ends, or the process does.
_WATCHER = """
import os, select, signal, sys
pid, seconds, last_words = sys.argv[1:]
if not select.select([sys.stdin], [], [], min(float(seconds), 1e8))[0]:
    try:
        print(last_words, file=sys.stderr, flush=True)
    finally:
        os.kill(int(pid), signal.SIGKILL)
"""


@contextlib.contextmanager
def killed_after(seconds: float, last_words: str) -> Iterator[None]:
    """Another process kills this one unless the block ends in time."""
    words = [sys.executable, "-I", "-S", "-c", _WATCHER, str(os.getpid()), str(seconds), last_words]
    with subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True):
        yield
