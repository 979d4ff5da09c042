"""Keeping freed memory in the process, for ranks that compute on a Linux CPU.

glibc hands every large block back to the kernel. A training step frees gigabytes and asks for
them again, and each page then costs a fault and its zeroing: up to a fifth of the step.
"""

import contextlib
import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # Another C library.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_MAX, 0)
            mallopt(_M_TRIM_THRESHOLD, -1)
