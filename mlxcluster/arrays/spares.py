"""A pool of host buffers. One is reused once every array that views it is gone.

A loop asks for results of the same sizes at each step. Fresh memory from the system costs a
fault and the zeroing of each page, which is a fifth of a large all-reduce on a fast link.
"""

from collections import deque

import numpy as np

from mlxcluster.arrays.protocol import Host

LEAST_BYTES = 1 << 20
MOST_KEPT_BYTES = 1 << 28

# A deque, whose operations are atomic: a buffer may be returned on any thread, at any moment.
_spares: deque[Host] = deque()


def empty(elements: int, dtype: str) -> Host:
    size = elements * np.dtype(dtype).itemsize
    if not LEAST_BYTES <= size <= MOST_KEPT_BYTES:
        return np.empty(elements, dtype)
    return np.asarray(_Lease(_take(size))).view(dtype)


def _take(size: int) -> Host:
    try:
        for _ in range(len(_spares)):
            if (spare := _spares.popleft()).size == size:
                return spare
            _spares.append(spare)
    except IndexError:
        pass  # Another thread took the last.
    return aligned(size)


def aligned(size: int) -> Host:
    """Bytes that start on a cache line. Some CPUs copy at a fraction of their speed otherwise."""
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


class _Lease:
    def __init__(self, memory: Host) -> None:
        self._memory, self._spares = memory, _spares
        self.__array_interface__ = memory.__array_interface__

    def __del__(self) -> None:
        self._spares.append(self._memory)
        while sum(spare.size for spare in self._spares.copy()) > MOST_KEPT_BYTES:
            self._spares.popleft()
