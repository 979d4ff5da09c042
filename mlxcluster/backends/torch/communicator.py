"""`torch.distributed` as a communicator: gloo, or NCCL when every rank has a GPU of its own.

The process group is private, so a script's own default group is left alone. Its store rides on our
authenticated links, because torch's TCPStore would listen to anyone.
"""

import json
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from mlxcluster.arrays import Array, attach
from mlxcluster.transport.communicator import Sockets
from mlxcluster.transport.interfaces import is_loopback

# What it holds depends on how torch was built.
dist: Any = torch.distributed
# Our watchdog decides when a call has failed. This is only for where it cannot free one.
GIVE_UP = timedelta(minutes=30)
# Left to itself, NCCL listens on an outer interface even then. The GPUs' own links are still used.
NCCL_ON_ONE_MACHINE = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}


def offer(device: str) -> str | None:
    """The best torch.distributed backend that this rank could run."""
    if not dist.is_available():
        return None
    if device.startswith("cuda") and dist.is_nccl_available():
        return "nccl"
    return "gloo" if dist.is_gloo_available() else None


class LauncherStore:
    """The key-value store that torchrun keeps at MASTER_PORT."""

    def __init__(self, timeout_s: float) -> None:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout_s))

    def publish(self, topic: str, value: Any) -> None:
        self._store.set(f"mlxcluster/{topic}", json.dumps(value))

    def read(self, topic: str) -> Any:
        key = f"mlxcluster/{topic}"
        return json.loads(self._store.get(key)) if self._store.check([key]) else None


class TorchCommunicator:
    def __init__(
        self,
        backend: str,
        place: tuple[int, int],
        address: str,
        device: str,
        store: tuple[Callable[[str, bytes], None], Callable[[str], bytes]],
    ) -> None:
        """`place` is the rank and the size. `store` publishes a key, and waits for one."""
        self.name = f"torch.distributed ({backend})"
        self.xp = attach("torch", device if backend == "nccl" else "cpu")
        self._backend, self._place, self._address = backend, place, address
        self._store = _store(*store)
        self._sockets = Sockets()
        self._group: Any = None

    def start(self) -> None:
        torch.set_grad_enabled(False)  # For this thread, which runs all the collectives.
        if self._backend == "nccl":
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")  # Raise, do not exit.
            # Or a thread of NCCL's polls the store, and so takes the GIL, even while Python exits.
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
            if is_loopback(self._address):
                os.environ.update(NCCL_ON_ONE_MACHINE)
            torch.cuda.set_device(self.xp.device)
            self._group = dist.ProcessGroupNCCL(
                self._store, *self._place, dist.ProcessGroupNCCL.Options()
            )
            self.all_reduce(self.xp.zeros([1]), "sum")  # NCCL connects on first use.
            return
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        # By default gloo takes what the hostname resolves to, which is often 127.0.1.1.
        options._devices = [gloo.create_device(hostname=self._address)]
        options._timeout = GIVE_UP
        with self._sockets.noting():
            self._group = gloo(self._store, *self._place, options)

    def all_reduce(self, flat: Array, op: str) -> Array:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
        self._finish(self._group.allreduce([flat], options))
        return flat

    def broadcast(self, flat: Array, root: int) -> Array:
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._finish(self._group.broadcast([flat.view(torch.uint8)], options))
        return flat

    def all_gather(self, flat: Array) -> list[Array]:
        rows = [torch.empty_like(flat) for _ in range(self._place[1])]
        as_bytes = [row.view(torch.uint8) for row in rows]
        self._finish(self._group.allgather([as_bytes], [flat.view(torch.uint8)]))
        return rows

    def abort(self) -> None:
        self._sockets.shut_down()
        if self._backend == "nccl" and self._group is not None:
            self._group.abort()

    def _finish(self, work: Any) -> None:
        work.wait()
        if self._backend == "nccl":  # There, `wait` only orders the streams.
            torch.cuda.current_stream().synchronize()


def _store(publish: Callable[[str, bytes], None], fetch: Callable[[str], bytes]) -> Any:
    seen: set[str] = set()

    class Store(dist.Store):  # type: ignore[misc]
        def set(self, key: str, value: Any) -> None:
            publish(key, value.encode() if isinstance(value, str) else bytes(value))
            seen.add(key)

        def get(self, key: str) -> bytes:
            value = fetch(key)
            seen.add(key)
            return value

        def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
            for key in keys:
                self.get(key)

        def check(self, keys: list[str]) -> bool:
            """NCCL's monitor calls this from its own thread, so it must not use the links."""
            return seen.issuperset(keys)

    return Store()
