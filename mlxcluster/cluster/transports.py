"""Deciding whether an engine carries a job's tensors, and setting it up."""

import contextlib
import importlib
import itertools
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from mlxcluster.cluster.placement import LinkSettings
from mlxcluster.cluster.seat import MLX_LAUNCH, Seat
from mlxcluster.cluster.survey import Network
from mlxcluster.collectives import Group
from mlxcluster.errors import ClusterError, InputError, Timeout
from mlxcluster.transport.engine import Engine
from mlxcluster.transport.handshake import plain_address
from mlxcluster.transport.interfaces import needs_scope, rdma_devices
from mlxcluster.transport.mail import Letter
from mlxcluster.transport.routes import LOOPBACK

log = logging.getLogger(__name__)

Devices = list[list[Any]]  # Each rank's RDMA device to each other, or None.


def choose_transport(
    group: Group, seat: Seat, network: Network, ring: Sequence[int], settings: LinkSettings
) -> None:
    group.agree({"--transport": settings.transport})
    backends, insists = zip(*group.gather_json([group.backend, settings.encrypt]), strict=True)
    asked, why = str(settings.transport), "as asked"
    if asked == "auto" and len(set(backends)) == 1 and not any(insists):
        if seat.natural_backend == group.backend:
            asked, why = group.backend, f"because {seat.launcher} started the job"
        elif group.backend == "mlx" and all(network.is_thunderbolt(*x) for x in _hops(ring)):
            asked, why = "mlx", "because Thunderbolt cables join the ring"
    if asked in ("auto", "socket"):
        return
    for rank, backend in enumerate(backends):
        if backend != asked or insists[rank]:
            problem = "is to encrypt, which no engine does" if insists[rank] else f"runs {backend}"
            raise InputError(
                f"--transport {asked} does not suit {group.name(rank)}, which {problem}. "
                "Pass --transport socket."
            )

    engine = (_mlx if asked == "mlx" else _torch)(group, seat, network, ring, settings)
    failure = engine if isinstance(engine, str) else group.use(engine, settings.timeout)
    if failure and settings.transport != "auto":
        raise ClusterError(f"{failure}. Pass --transport socket.")
    if group.rank == 0 and failure:
        log.warning(f"{failure}. Tensors travel over sockets.")
    elif group.rank == 0:
        log.warning(
            f"Tensors travel by {group.transport}, {why}. It neither encrypts nor authenticates; "
            "--transport socket (MLXCLUSTER_TRANSPORT=socket) does."
        )


def _mlx(
    group: Group, seat: Seat, network: Network, ring: Sequence[int], settings: LinkSettings
) -> Engine | str:
    make = importlib.import_module("mlxcluster.transport.mlx_engine").MlxEngine
    if seat.launcher == MLX_LAUNCH:
        known = {"MLX_HOSTFILE": "ring", "MLX_IBV_DEVICES": "jaccl", "NCCL_HOST_IP": "nccl"}
        backend = next(name for variable, name in known.items() if variable in os.environ)
        if backend == "nccl":
            return "mlxcluster does not drive MLX's NCCL backend"
        return make(backend, group.rank, range(group.size), {}, settings.timeout)

    # A rank listens for its left neighbour, at the address by which they are joined.
    addresses = {rank: network.address(rank, left) for left, rank in _hops(ring)}
    if any(plain_address(address).version != 4 for address in addresses.values()):
        return "mx.distributed needs IPv4 between neighbours"
    # Bound but not listening, or a quicker neighbour would take it for MLX's and never call again.
    with socket.socket() as holder:
        holder.bind((addresses[group.rank], 0))
        ports, present = zip(
            *group.gather_json([holder.getsockname()[1], rdma_devices()]), strict=True
        )
    doors = [f"{addresses[rank]}:{ports[rank]}" for rank in ring]
    devices = (seat.ticket and seat.ticket.rdma) or rdma_matrix(network, present)
    coordinator = f"{network.address(ring[0], ring[ring.index(group.rank) or 1])}:{ports[ring[0]]}"
    backend, variables = "jaccl", jaccl_variables(devices, ring, coordinator)
    if not variables:
        backend, variables = "ring", {"MLX_HOSTFILE": [[door] for door in doors]}
    variables |= {"MLX_RANK": str(ring.index(group.rank))}
    return make(backend, group.rank, ring, variables, settings.timeout)


def rdma_matrix(network: Network, present: Sequence[Sequence[str]]) -> Devices:
    """`present` is each rank's RDMA devices. One serves a pair if it is their cable's port."""

    def device(a: int, b: int) -> str | None:
        face = network.interface(a, b) if a != b else None
        return name if face and (name := f"rdma_{face.name}") in present[a] else None

    return [[device(a, b) for b in range(len(present))] for a in range(len(present))]


def jaccl_variables(devices: Devices, ring: Sequence[int], coordinator: str) -> dict[str, Any]:
    """Nothing, unless there are RDMA cables between all pairs or at least around the ring."""

    def cabled(pairs: Any) -> bool:
        return all(devices[a][b] and devices[b][a] for a, b in pairs)

    if not cabled(_hops(ring)):
        return {}
    matrix = [[devices[a][b] for b in ring] for a in ring]
    only_ring = {} if cabled(itertools.combinations(ring, 2)) else {"MLX_JACCL_RING": "1"}
    return {"MLX_IBV_DEVICES": matrix, "MLX_JACCL_COORDINATOR": coordinator, **only_ring}


def _torch(
    group: Group, seat: Seat, network: Network, ring: Sequence[int], settings: LinkSettings
) -> Engine | str:
    module = importlib.import_module("torch_compat.backend.engine")
    ranks = group.gather_json([module.offer(group.device), socket.gethostname(), group.device])
    for rank, (offer, *_) in enumerate(ranks):
        if offer is None:
            return f"The torch of {group.name(rank)} was built without torch.distributed"
    if any(needs_scope(path.addresses[0]) for path in network.paths.values()):
        return "torch.distributed needs other addresses than IPv6 link-local ones"
    gpus = {(host, device) for offer, host, device in ranks if offer == "nccl"}
    mine = (network.address(group.rank, rank) for rank in range(group.size) if rank != group.rank)
    return module.TorchEngine(
        "nccl" if len(gpus) == group.size else "gloo",
        (group.rank, group.size),
        next((address for address in mine if address != LOOPBACK), LOOPBACK),
        group.device,
        _board(group, settings.timeout),
    )


def _board(
    group: Group, timeout_s: float
) -> tuple[Callable[[str, bytes], None], Callable[[str], bytes]]:
    """Values by key that every rank can read, for an engine to trade addresses by."""
    known: dict[str, bytes] = {}
    others = [rank for rank in range(group.size) if rank != group.rank]

    def publish(key: str, value: bytes) -> None:
        known[key] = value
        group.post(Letter(key, [value]), others, "board", "the engine's set-up")

    def fetch(key: str) -> bytes:
        deadline = time.monotonic() + timeout_s
        for rank in itertools.cycle(others):
            if key in known or time.monotonic() > deadline:
                break
            with contextlib.suppress(Timeout):
                about, [value] = group.collect(rank, "board", 0.002)
                known[about] = bytes(value)
        if key not in known:
            raise RuntimeError(f"no rank published {key}")
        return known[key]

    return publish, fetch


def _hops(ring: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(ring, [*ring[1:], ring[0]], strict=True))
