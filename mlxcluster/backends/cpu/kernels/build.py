"""Compiling the kernels for this very CPU, once, with the system's C compiler."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import platformdirs

from mlxcluster.errors import first_line

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
# Sums may be reordered, so that they vectorize. -ffast-math would also change the whole process.
_MATH = "-fassociative-math -fno-signed-zeros -fno-trapping-math -fno-math-errno -ffp-contract=fast"
_TIMEOUT_S = 120


class NoKernels(Exception):
    """Says why, and what to do."""


def for_this_cpu() -> list[str]:
    if platform.machine() == "x86_64":
        return ["-march=native", "-mprefer-vector-width=512"]
    return ["-mcpu=native"]


def build(target: list[str]) -> ctypes.CDLL:
    units = [path for path in _SOURCES if path.suffix == ".c"]
    return build_library(units, ["-O3", *_MATH.split(), *target], ["-lm"])


def build_library(units: list[Path], flags: list[str], linked: list[str]) -> ctypes.CDLL:
    """The file's name stands for the compiler and the CPU too, as machines may share a home."""
    flags = ["-fopenmp", *flags]
    language = "c" if units[0].suffix == ".c" else "c++"
    macros = _compile(*flags, "-dM", "-E", "-x", language, os.devnull).splitlines()
    known = [*map(str.encode, flags), *sorted(macros), *map(Path.read_bytes, _SOURCES + units)]
    cache = platformdirs.user_cache_path("mlxcluster")
    library = cache / f"kernels-{hashlib.sha256(b''.join(known)).hexdigest()[:24]}.so"
    with contextlib.suppress(OSError):  # It is not there yet, or it is damaged.
        return ctypes.CDLL(str(library))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:  # Ranks may race.
            made = Path(folder, library.name)
            _compile(*flags, "-shared", "-fPIC", *map(str, units), "-o", str(made), *linked)
            made.replace(library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise NoKernels(
            f"They cannot be kept in {cache} ({first_line(error)}). "
            "Set XDG_CACHE_HOME to another folder."
        ) from error


def _compile(*arguments: str) -> bytes:
    compiler = os.environ.get("CC") or "cc"
    try:
        return subprocess.run(
            [*shlex.split(compiler), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=_TIMEOUT_S,
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        why = f" ({said.splitlines()[0]})" if said else ""
        raise NoKernels(
            f"`{compiler}` cannot compile them{why}. Install gcc, or set CC."
        ) from error
