"""Repositories in the current folder."""

import shlex
import subprocess


def git(line):
    return subprocess.run(
        ["git", *shlex.split(line)], check=True, capture_output=True, encoding="utf-8"
    ).stdout
