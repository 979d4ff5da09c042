"""`mx.distributed` as a communicator: its TCP ring, or JACCL (RDMA over Thunderbolt 5).

Both run on a CPU stream of their own. Each collective is evaluated before any operation uses it,
because Metal kills a command buffer that waits for some seconds. `mx.stream` must not be used here:
it changes the default device of every thread.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Array, attach
from mlxcluster.backends.mlx.setup import mx
from mlxcluster.transport.communicator import Sockets
from mlxcluster.transport.watchdog import killed_after

_REDUCE = {"sum": "all_sum", "max": "all_max", "min": "all_min"}
_RETRIES_S = 5  # MLX pauses for whole seconds before it calls a neighbour again.
# MLX keeps the group of its first `init` for good, even a broken one.
_was_started = False


class MlxCommunicator:
    def __init__(
        self,
        backend: str,
        rank: int,
        order: Sequence[int],
        variables: Mapping[str, Any],
        timeout_s: float,
    ) -> None:
        """`order` lists our ranks as MLX numbers them. `variables` are MLX's own, unless its
        launcher has set them; one that is not a string is passed as a JSON file."""
        self.name = f"mx.distributed ({backend})"
        self.xp = attach("mlx")
        self._backend, self._rank, self._order = backend, rank, list(order)
        self._variables, self._timeout_s = variables, timeout_s
        self._sockets = Sockets()
        self._group: Any = None

    def start(self) -> None:
        global _was_started  # noqa: PLW0603  (MLX's state belongs to the process)
        if _was_started:
            raise RuntimeError("MLX sets it up only once in a process")
        _was_started = True
        limit_s = self._timeout_s + _RETRIES_S
        why = (
            f"error: {self.name} got no call on rank {self._rank} in {limit_s:.0f} s, so "
            "the rank is killed. Check for a firewall between ranks, or pass --transport socket."
        )
        # It waits for its neighbour without end, and keeps the GIL meanwhile.
        with killed_after(limit_s, why), _environment(self._variables), self._sockets.noting():
            self._group = mx.distributed.init(strict=True, backend=self._backend)

    def all_reduce(self, flat: Array, op: str) -> Array:
        return _evaluated(getattr(mx.distributed, _REDUCE[op])(flat, group=self._group))

    def broadcast(self, flat: Array, root: int) -> Array:
        """MLX has none. A sum with zeros is exact on integers, for -0 and NaN too."""
        bits = flat.view(mx.uint16 if flat.itemsize == 2 else mx.uint32)
        total = self.all_reduce(bits if self._rank == root else mx.zeros_like(bits), "sum")
        return _evaluated(total.view(flat.dtype))

    def all_gather(self, flat: Array) -> list[Array]:
        rows = _evaluated(mx.distributed.all_gather(flat[None], group=self._group))
        return _evaluated([rows[self._order.index(rank)] for rank in sorted(self._order)])

    def abort(self) -> None:
        self._sockets.shut_down()


def _evaluated(x: Any) -> Any:
    mx.eval(x)
    return x


@contextlib.contextmanager
def _environment(variables: Mapping[str, Any]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    with tempfile.TemporaryDirectory(prefix="mlxcluster-") as folder:
        try:
            for name, value in variables.items():
                Path(folder, name).write_text(json.dumps(value), encoding="utf-8")
                os.environ[name] = value if isinstance(value, str) else str(Path(folder, name))
            yield
        finally:
            for name, value in before.items():
                os.environ.pop(name) if value is None else os.environ.update({name: value})
