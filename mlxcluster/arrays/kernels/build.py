"""Compiling the kernels for this very CPU, once, with the system's C compiler."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import platformdirs

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
# Sums may be reordered, so that they vectorize. -ffast-math would also change the whole process.
_MATH = "-fassociative-math -fno-signed-zeros -fno-trapping-math -fno-math-errno -ffp-contract=fast"
_TIMEOUT_S = 120


def for_this_cpu() -> list[str]:
    if platform.machine() == "x86_64":
        return ["-march=native", "-mprefer-vector-width=512"]
    return ["-mcpu=native"]


def build(target: list[str]) -> Path:
    """The library. Its name stands for the compiler and the CPU, as machines may share a home."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), "-O3", "-fopenmp", *_MATH.split()]
    macros = _run([*compiler, *target, "-dM", "-E", "-x", "c", os.devnull]).splitlines()
    digest = hashlib.sha256(b"".join([*sorted(macros), *map(Path.read_bytes, _SOURCES)]))
    library = platformdirs.user_cache_path("mlxcluster") / f"kernels-{digest.hexdigest()[:24]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:  # Ranks may race.
            made = Path(folder, library.name)
            units = [str(path) for path in _SOURCES if path.suffix == ".c"]
            _run([*compiler, *target, "-shared", "-fPIC", *units, "-o", str(made), "-lm"])
            made.replace(library)
    return library


def _run(command: list[str]) -> bytes:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_TIMEOUT_S
    ).stdout
