"""Files by name, and real disks of a chosen size and kind, which need Linux and root."""

import contextlib
import errno
import os
import shutil
import subprocess
from pathlib import Path

import pytest


@contextlib.contextmanager
def mounted(folder, *arguments):
    Path(folder).mkdir(exist_ok=True)
    folder = Path(folder).resolve()
    command = ["mount", *arguments, folder]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:  # noqa: PLW1510
        pytest.skip("cannot mount a disk")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def small_disk(folder, megabytes):
    return mounted(folder, "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs")


def fill(path):
    """Take all the room that is left."""
    with Path(path).open("ab", buffering=0) as file, pytest.raises(OSError) as full:
        while True:
            file.write(os.urandom(1 << 16))
    assert full.value.errno == errno.ENOSPC


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")


def read(folder):
    files = (x for x in Path(folder).rglob("*") if x.is_file())
    return {x.relative_to(folder).as_posix(): x.read_text() for x in files}
