"""Choosing between our sockets and a framework's communicator, and setting that up."""

import contextlib
import importlib
import itertools
import logging
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from mlxcluster.cluster.launch.rank_env import MLX_LAUNCH, TORCHRUN, RankEnv
from mlxcluster.cluster.placement import LinkSettings
from mlxcluster.cluster.rendezvous.exposure import Connection, are_private
from mlxcluster.cluster.rendezvous.topology import Topology
from mlxcluster.collectives import Group
from mlxcluster.errors import ClusterError, InputError, Timeout
from mlxcluster.transport.communicator import Communicator
from mlxcluster.transport.handshake import plain_address
from mlxcluster.transport.interfaces import is_loopback, needs_scope, rdma_devices
from mlxcluster.transport.mailbox import Message
from mlxcluster.transport.routes import LOOPBACK

log = logging.getLogger(__name__)

Devices = list[list[Any]]  # Each rank's RDMA device to each other, or None.
_LIBRARIES = {"mlx": "mx.distributed", "torch": "torch.distributed"}


def choose_transport(
    group: Group, rank_env: RankEnv, topology: Topology, ring: Sequence[int], settings: LinkSettings
) -> None:
    group.agree({"--transport": settings.transport})
    backends, insists = zip(*group.gather_json([group.backend, settings.encrypt]), strict=True)
    if settings.transport == "auto":
        could_suit = set(backends) in ({"mlx"}, {"torch"}) and not any(insists)
        why = _why_a_communicator(group, rank_env, topology, ring) if could_suit else None
        if could_suit and not why and group.rank == 0:
            _mention_communicator(group, rank_env, topology, settings)
    elif settings.transport == "socket":
        why = None
    else:
        _check_it_suits(settings.transport, group, backends, insists)
        why = "as asked"
    if not why:
        return

    communicator = (_mlx if group.backend == "mlx" else _torch)(
        group, rank_env, topology, ring, settings
    )
    failure = (
        communicator if isinstance(communicator, str) else group.use(communicator, settings.timeout)
    )
    if failure and settings.transport != "auto":
        raise ClusterError(f"{failure}. Pass --transport socket.")
    if group.rank == 0 and failure:
        log.warning(f"{failure}. Tensors travel over sockets.")
    elif group.rank == 0:
        log.warning(
            f"Tensors travel by {group.transport}, {why}. It neither encrypts nor authenticates; "
            "--transport socket (MLXCLUSTER_TRANSPORT=socket) does."
        )


def _why_a_communicator(
    group: Group, rank_env: RankEnv, topology: Topology, ring: Sequence[int]
) -> str | None:
    """Why `auto` takes a communicator, or None. No other machine may see or reach its traffic."""
    if group.backend == "torch":
        is_due = rank_env.launcher == TORCHRUN and topology.is_one_machine
        return "because torchrun started the job on one machine" if is_due else None
    if rank_env.launcher == MLX_LAUNCH:
        is_due = are_private(_launched_connections(rank_env), group, topology)
        where = "on one machine" if topology.is_one_machine else "over Thunderbolt cables"
        return f"because mlx.launch started the job {where}" if is_due else None
    connections = _ring_connections(topology, ring)
    is_cabled = not any(is_loopback(connection.address) for connection in connections)
    is_due = is_cabled and are_private(connections, group, topology)
    return "because Thunderbolt cables join the ring" if is_due else None


def _mention_communicator(
    group: Group, rank_env: RankEnv, topology: Topology, settings: LinkSettings
) -> None:
    is_expected = rank_env.natural_backend == group.backend
    if is_expected or not topology.is_one_machine:
        is_encrypted = settings.encrypt is None and not topology.is_one_machine
        log.log(
            logging.WARNING if is_expected else logging.INFO,
            f"Tensors travel over mlxcluster's {'encrypted' if is_encrypted else 'own'} sockets. "
            f"On a private network, --transport {group.backend} (MLXCLUSTER_TRANSPORT="
            f"{group.backend}) takes {_LIBRARIES[group.backend]} instead.",
        )


def _check_it_suits(
    asked: str, group: Group, backends: Sequence[str], insists: Sequence[bool | None]
) -> None:
    for rank, backend in enumerate(backends):
        refusal = f"--transport {asked} does not suit {group.name(rank)}, which"
        if backend != asked:
            raise InputError(f"{refusal} runs {backend}. Pass --transport socket.")
        if insists[rank]:
            raise InputError(
                f"{refusal} is to encrypt, as no communicator does. Pass --transport socket, or "
                "on a private network --no-encrypt."
            )


def _launched_connections(rank_env: RankEnv) -> list[Connection]:
    """Those that mlx.launch has arranged: around its ring, or else to its coordinator."""
    if len(rank_env.mlx_addresses) == rank_env.size:
        pairs = _hops(range(rank_env.size))
    else:
        pairs = [(rank, 0) for rank in range(1, rank_env.size)]
    return [Connection(a, b, address) for a, b in pairs for address in rank_env.mlx_addresses[b]]


def _ring_connections(topology: Topology, ring: Sequence[int]) -> list[Connection]:
    """A rank listens for its left neighbour, at the address by which they are joined."""
    return [Connection(left, rank, topology.address(rank, left)) for left, rank in _hops(ring)]


def _mlx(
    group: Group, rank_env: RankEnv, topology: Topology, ring: Sequence[int], settings: LinkSettings
) -> Communicator | str:
    make = importlib.import_module("mlxcluster.backends.mlx.communicator").MlxCommunicator
    if rank_env.launcher == MLX_LAUNCH:
        known = {"MLX_HOSTFILE": "ring", "MLX_IBV_DEVICES": "jaccl", "NCCL_HOST_IP": "nccl"}
        backend = next(name for variable, name in known.items() if variable in os.environ)
        if backend == "nccl":
            return "mlxcluster does not drive MLX's NCCL backend"
        return make(backend, group.rank, range(group.size), {}, settings.timeout)

    addresses = {rank: address for _, rank, address in _ring_connections(topology, ring)}
    if any(plain_address(address).version != 4 for address in addresses.values()):
        return "mx.distributed needs IPv4 between neighbours"
    # Bound but not listening, or a quicker neighbour would take it for MLX's and never call again.
    with socket.socket() as holder:
        holder.bind((addresses[group.rank], 0))
        ports, present = zip(
            *group.gather_json([holder.getsockname()[1], rdma_devices()]), strict=True
        )
    devices = (rank_env.spec and rank_env.spec.rdma) or rdma_matrix(topology, present)
    coordinator = _coordinator(group, topology, ring, must_be_private=settings.transport == "auto")
    jaccl = coordinator and jaccl_variables(devices, ring, f"{coordinator}:{ports[ring[0]]}")
    variables = jaccl or {"MLX_HOSTFILE": [[f"{addresses[rank]}:{ports[rank]}"] for rank in ring]}
    variables |= {"MLX_RANK": str(ring.index(group.rank))}
    return make("jaccl" if jaccl else "ring", group.rank, ring, variables, settings.timeout)


def _coordinator(
    group: Group, topology: Topology, ring: Sequence[int], *, must_be_private: bool
) -> str | None:
    """JACCL's first rank has one port for all the others. This is its address, as seen from here.

    Where each cable has a subnet of its own, that port must be open on every network.
    """
    first, *others = ring
    connections = [Connection(rank, first, topology.address(first, rank)) for rank in others]
    is_one_address = len({connection.address for connection in connections}) == 1
    if must_be_private and not (is_one_address and are_private(connections, group, topology)):
        return None
    if group.rank != first:
        return topology.address(first, group.rank)
    return connections[0].address if is_one_address else "0.0.0.0"


def rdma_matrix(topology: Topology, present: Sequence[Sequence[str]]) -> Devices:
    """`present` is each rank's RDMA devices. One serves a pair if it is their cable's port."""

    def device(a: int, b: int) -> str | None:
        face = topology.interface(a, b) if a != b else None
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
    group: Group, rank_env: RankEnv, topology: Topology, ring: Sequence[int], settings: LinkSettings
) -> Communicator | str:
    module = importlib.import_module("mlxcluster.backends.torch.communicator")
    ranks = group.gather_json([module.offer(group.device), socket.gethostname(), group.device])
    for rank, (offer, *_) in enumerate(ranks):
        if offer is None:
            return f"The torch of {group.name(rank)} was built without torch.distributed"
    if any(needs_scope(path.addresses[0]) for path in topology.paths.values()):
        return "torch.distributed needs other addresses than IPv6 link-local ones"
    gpus = {(host, device) for offer, host, device in ranks if offer == "nccl"}
    mine = (topology.address(group.rank, rank) for rank in range(group.size) if rank != group.rank)
    return module.TorchCommunicator(
        "nccl" if len(gpus) == group.size else "gloo",
        (group.rank, group.size),
        next((address for address in mine if not is_loopback(address)), LOOPBACK),
        group.device,
        _store(group, settings.timeout),
    )


def _store(
    group: Group, timeout_s: float
) -> tuple[Callable[[str, bytes], None], Callable[[str], bytes]]:
    """A key-value store over the group, through which a communicator exchanges addresses."""
    known: dict[str, bytes] = {}
    others = [rank for rank in range(group.size) if rank != group.rank]

    def publish(key: str, value: bytes) -> None:
        known[key] = value
        group.send_message(Message(key, [value]), others, "store", "the communicator's set-up")

    def fetch(key: str) -> bytes:
        deadline = time.monotonic() + timeout_s
        for rank in itertools.cycle(others):
            if key in known or time.monotonic() > deadline:
                break
            with contextlib.suppress(Timeout):
                about, [value] = group.recv_message(rank, "store", 0.002)
                known[about] = bytes(value)
        if key not in known:
            raise RuntimeError(f"no rank published {key}")
        return known[key]

    return publish, fetch


def _hops(ring: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(ring, [*ring[1:], ring[0]], strict=True))
