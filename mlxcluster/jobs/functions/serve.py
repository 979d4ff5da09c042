"""`python -m mlxcluster.jobs.functions.serve FOLDER`: an interpreter that answers calls.

They come on its standard input and are answered on its output, which the function never sees.
"""

import contextlib
import importlib
import io
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from mlxcluster.jobs.functions import pipe, source, values
from mlxcluster.jobs.functions.remote import remote

FUNCTION, MODULES = "function", "modules"
MAX_TRACEBACK_CHARS = 50_000

_writing = threading.RLock()


def main(folder: Path) -> None:
    asks, answers = (os.fdopen(os.dup(fd), mode) for fd, mode in ((0, "rb"), (1, "wb")))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What bypasses sys.stdout comes out as errors do.
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Forwarded(answers, stream), "utf-8", "backslashreplace", None, True)
        for stream in (1, 2)
    )
    (folder / MODULES).mkdir(exist_ok=True)
    os.chdir(folder / MODULES)
    sys.path[0] = str(folder / MODULES)
    function = None
    while asked := pipe.read(asks):
        try:
            function = function or load((folder / FUNCTION).read_bytes())
            args, kwargs = values.decode(asked[1])
            reply, result = {}, values.encode(function(*args, **kwargs), "The result")
        except (Exception, SystemExit) as error:
            reply, result = {"raised": _describe(error)}, b""
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        with _writing:
            pipe.write(answers, reply, result)


def load(data: bytes) -> Callable[..., Any]:
    """Rebuild the function from the steps of `source.extract`."""
    about = values.decode(data)
    if "mlx" in about["packages"]:
        importlib.import_module("mlxcluster.backends.mlx.setup")
    module = sys.modules["__function__"] = ModuleType("__function__")
    names = vars(module)
    names[source.DECORATOR] = remote
    for step in about["steps"]:
        if "maybe" in step:
            with contextlib.suppress(ImportError):
                importlib.import_module(step["maybe"])
        elif "module" in step:
            found = importlib.import_module(step["module"])
            names[step["as"]] = getattr(found, step["member"]) if "member" in step else found
        elif "source" in step:
            _remember(step["source"], step["file"], step["line"])
            exec(source.compiled(step["source"], step["file"], step["line"]), names)
        else:
            names[step["as"]] = names[step["same_as"]] if "same_as" in step else step["value"]
    return names[about["name"]]


def _remember(text: str, file: str, first_line: int) -> None:
    """So that a traceback shows the lines of the caller's file."""
    new = io.StringIO(text).readlines()
    entry: Any = linecache.cache.get(file)
    lines = entry[2] if entry else []
    lines += ["\n"] * (first_line - 1 + len(new) - len(lines))
    lines[first_line - 1 : first_line - 1 + len(new)] = new
    linecache.cache[file] = (0, None, lines, file)


def _describe(error: BaseException) -> dict[str, Any]:
    frames, ours = error.__traceback__, str(Path(__file__).parent)
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    return {
        "summary": f"{type(error).__name__}: {error}".strip().partition("\n")[0][:300].rstrip(":"),
        "traceback": text[-MAX_TRACEBACK_CHARS:],
        "kinds": [x.__name__ for x in type(error).__mro__ if x.__module__ == "builtins"],
    }


class _Forwarded(io.RawIOBase):
    name = "<worker>"

    def __init__(self, answers: IO[bytes], stream: int) -> None:
        self._answers, self._stream, self._owner = answers, stream, os.getpid()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        if os.getpid() != self._owner:  # A forked child shares the pipe, and not the lock.
            return os.write(2, data)
        with _writing:
            pipe.write(self._answers, {"stream": self._stream}, bytes(data))
        return len(data)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
