"""The errors that users see. Each message says who, what, and what to do next."""

import difflib
import functools
import logging
import re
from collections.abc import Iterable


class ClusterError(Exception):
    """A failure that is reported by its message alone, without a traceback."""

    exit_code = 1


class InputError(ClusterError):
    """A flag, file or model cannot be used as given."""

    exit_code = 2


class Misuse(ClusterError, ValueError, TypeError):
    """A program called the library with something that it cannot take."""


class Timeout(ClusterError, TimeoutError):
    """What a program waited for did not come in the time that it allowed."""


class Mismatch(ClusterError):
    """Ranks disagree on something that they must share."""


class PeerLost(ClusterError):
    """Another rank died, froze or gave up."""

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = rank


class Leaving(ClusterError):
    """This node cannot go on, and a run that can outlast it does."""


class FileUnavailable(Leaving):
    """A file that this node has come to need, such as a model's shard, cannot be fetched."""


class OutOfMemory(Leaving):
    """There is nothing left to shrink."""

    @classmethod
    def of(cls, who: str) -> "OutOfMemory":
        advice = "Lower --micro-batch, --max-tokens or --max-prompt-tokens."
        return cls(f"{who} ran out of memory. {advice}")


class RemoteError(ClusterError):
    """A function raised an exception on a worker. The message holds its traceback."""


_NO_MEMORY = (
    "out of memory|allocate memory|unable to allocate|bad_alloc",
    "metal::malloc|insufficient memory",  # MLX on Metal.
    "invalid buffer size",  # MPS.
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuDNN and their like.
    r"NVML_SUCCESS == r\b",  # On a Jetson, torch fails while it gathers the figures for its error.
    "not enough memory|paging file is too small",  # Windows.
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a library ran out of memory. A ClusterError may only relay another rank's error."""
    says_so = re.search("|".join(_NO_MEMORY), str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(says_so and not isinstance(error, ClusterError))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote inside a message of ours."""
    head, *rest = [line.strip() for line in str(error).strip().splitlines()] or [
        type(error).__name__
    ]
    return " ".join([head, *rest[:1]] if head.endswith(":") else [head]).rstrip(".,")[:300]


@functools.cache
def warn_once(log: logging.Logger, text: str) -> None:
    log.warning(text)
