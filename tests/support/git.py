"""Files and repositories in the current folder."""

import shlex
import subprocess
from pathlib import Path


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def git(line):
    return subprocess.run(
        ["git", *shlex.split(line)], check=True, capture_output=True, encoding="utf-8"
    ).stdout
