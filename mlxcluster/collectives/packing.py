"""A nest of arrays as a few flat host buffers, one per dtype, and back."""

from typing import Any

import numpy as np

from mlxcluster.arrays import NUMPY, Host, arrays_of, nest

_HALF_PRECISION = ("float16", "bfloat16")


class Packed:
    """The buffers are copies, so a collective may work in them and leave its input alone."""

    def __init__(self, value: Any, *, widen: bool = False) -> None:
        """With `widen`, half-precision leaves are held in float32, to be accumulated there."""
        self._value = value
        self._leaves = nest.flatten(value)
        hosts = {path: arrays_of(x).to_host(x) for path, x in self._leaves.items()}
        self.layout = {path: f"{h.dtype.name}{list(h.shape)}" for path, h in hosts.items()}
        self._dtypes = {path: h.dtype for path, h in hosts.items()}

        by_dtype: dict[str, list[str]] = {}
        for path, host in hosts.items():
            if host.dtype.kind not in "biuf" and host.dtype.name != "bfloat16":
                found = type(self._leaves[path]).__name__
                raise TypeError(f"Collectives carry numbers, but {path or 'this'} is a {found}.")
            wide = widen and host.dtype.name in _HALF_PRECISION
            by_dtype.setdefault("float32" if wide else host.dtype.name, []).append(path)

        self.buffers: list[Host] = []
        self._views: dict[str, Host] = {}
        for dtype, paths in by_dtype.items():
            buffer = np.empty(sum(hosts[path].size for path in paths), dtype)
            self.buffers.append(buffer)
            for path in paths:
                view, buffer = buffer[: hosts[path].size], buffer[hosts[path].size :]
                self._views[path] = view.reshape(hosts[path].shape)
                self._views[path][...] = hosts[path]

    def unpack(self) -> Any:
        """The buffers' contents, as the same kinds of array on the same devices."""
        return nest.rebuild(self._value, {path: self._restore(path) for path in self._leaves})

    def _restore(self, path: str) -> Any:
        like, host = self._leaves[path], self._views[path].astype(self._dtypes[path], copy=False)
        if isinstance(like, np.generic):
            return host[()]
        if isinstance(like, int | float):
            return host.item()
        xp = arrays_of(like)
        return host if xp is NUMPY else xp.asarray(host)
