"""A real terminal: tmux, on a socket of the test's own."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile

import psutil
import pytest

from tests.support import PYTHONPATH
from tests.support.jobs import MLXCLUSTER, until

needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")


class Terminal:
    """With a shell in the current folder."""

    def __init__(self, columns=80, rows=24):
        self._folder = tempfile.mkdtemp()  # A socket's path must be short.
        self._processes = set()
        self._tmux("new-session", "-d", "-x", columns, "-y", rows, "PS1='$ ' bash --norc")
        self._shell = psutil.Process(int(self.ask("pane_pid")))

    def mlxcluster(self, line, prefix=()):
        self.press(f"clear; {shlex.join([*prefix, *MLXCLUSTER])} {line}; echo exit=$?", "Enter")

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def screen(self):
        return self._tmux("capture-pane", "-p", "-J")

    def wait_for(self, *texts):
        with contextlib.suppress(AssertionError):
            until(lambda: all(map(self.screen().__contains__, texts)))
        screen = self.screen()
        assert all(text in screen for text in texts), screen
        return screen

    def ask(self, variable):
        return self._tmux("display-message", "-p", f"#{{{variable}}}").strip()

    def processes(self):
        self._processes |= set(running := self._shell.children(recursive=True))
        return running

    def hang_up(self):
        """As when its window is closed."""
        self.processes()
        self._tmux("kill-server")

    def close(self):
        with contextlib.suppress(psutil.Error, subprocess.CalledProcessError):
            self.hang_up()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        shutil.rmtree(self._folder)

    def _tmux(self, *words):
        command = ["tmux", "-u", "-f", os.devnull, "-S", f"{self._folder}/tmux", *map(str, words)]
        env = os.environ | {"PYTHONPATH": PYTHONPATH, "LANG": "C.UTF-8", "HISTFILE": os.devnull}
        return subprocess.run(command, env=env, check=True, capture_output=True).stdout.decode()
