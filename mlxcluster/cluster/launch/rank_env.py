"""The rank environment: rank, world size and rank 0's address, from any launcher's variables."""

import hashlib
import json
import os
import re
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxcluster.cluster.launch.spec import LaunchSpec, run_id
from mlxcluster.cluster.placement import MAX_NODES
from mlxcluster.errors import InputError

OURS, BY_HAND, TORCHRUN, MLX_LAUNCH = "mlxcluster", "hand", "torchrun", "mlx.launch"
MAX_RANKS = 1024
_TAKEN = "MLXCLUSTER_RANK_TAKEN_BY"
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
# If a launcher names no port, rank 0 takes the first free one of a few derived from the job's id.
# They lie below the ephemeral range.
DERIVED_PORTS, DERIVED_TRIES = range(20000, 30000), 5


@dataclass(frozen=True, kw_only=True)
class RankEnv:
    launcher: str | None = None
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    job: str = ""
    # Whether all ranks are known to be on this machine, so that nothing else need reach them.
    one_host: bool = False
    # Where rank 0 listens. With no ports, it publishes its port in the launcher's store.
    hosts: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()
    source: str | None = None  # See Route.
    spec: LaunchSpec | None = None
    # Where mlx.launch has told MLX to listen: on each rank of a ring, or else on rank 0 alone.
    mlx_addresses: tuple[tuple[str, ...], ...] = ()

    @property
    def is_nearby(self) -> bool:
        return bool(self.spec and self.spec.job_folder)

    @property
    def is_newcomer(self) -> bool:
        return bool(self.spec and self.spec.contacts)

    @property
    def is_elastic(self) -> bool:
        """Foreign launchers end all ranks when one ends."""
        return self.is_nearby or (self.launcher in (OURS, BY_HAND) and 1 < self.size <= MAX_NODES)

    @property
    def run_id(self) -> str:
        """The same on a job's ranks. A lone rank gets a new one each time."""
        if self.spec and self.spec.secret:
            return run_id(self.spec.secret)
        if self.size == 1:
            return secrets.token_hex(6)
        job = [self.launcher, self.job, self.hosts, self.ports]
        return hashlib.sha256(json.dumps(job).encode()).hexdigest()[:12]

    @property
    def natural_backend(self) -> str | None:
        return {TORCHRUN: "torch", MLX_LAUNCH: "mlx"}.get(self.launcher or "")

    @property
    def name(self) -> str | None:
        """The cluster's name, under -n."""
        return self.spec.name if self.spec else None

    @property
    def entry(self) -> str:
        return self.spec.entry if self.spec else ""

    def take(self) -> None:
        """Claim the rank: tell our launcher, and keep child processes from inheriting it."""
        os.environ[_TAKEN] = f"{os.getpid()} {self._identity}"
        if self.spec:
            self.spec.publish(f"calling-{self.rank}", True)

    @property
    def is_taken(self) -> bool:
        pid, _, identity = os.environ.get(_TAKEN, "").partition(" ")
        return not self.spec and identity == self._identity and pid != str(os.getpid())

    @property
    def _identity(self) -> str:
        return json.dumps([self.launcher, self.job, self.rank, self.size, self.ports])


def read_rank_env() -> RankEnv:
    """The innermost launcher counts: mpirun inside an sbatch script sees both's variables."""
    readers = (_ours, _torchrun, _mlx_launch, _by_hand, _mpirun, _srun)
    rank_env = next(filter(None, (read() for read in readers)), RankEnv())
    if not 0 <= rank_env.rank < rank_env.size <= MAX_RANKS:
        raise InputError(
            f"This process was started as rank {rank_env.rank} of {rank_env.size}. Ranks count "
            f"from 0, and there may be {MAX_RANKS}. Check RANK and WORLD_SIZE."
        )
    if rank_env.is_taken:  # This is a rank's helper, such as a DataLoader's worker.
        return RankEnv()
    if rank_env.launcher:
        os.environ["MLXCLUSTER_LOCAL_RANK"] = str(rank_env.local_rank)  # Picks the GPU.
    return rank_env


def _ours() -> RankEnv | None:
    if not (spec := LaunchSpec.take()):
        return None
    place: Any = {"rank": spec.rank, "size": spec.size, "local_rank": spec.local_rank}
    rank_env = RankEnv(launcher=OURS, spec=spec, hosts=tuple(spec.leader_hosts), **place)
    if spec.secret is None:
        return _with_master(rank_env)
    return replace(rank_env, one_host=spec.local_size == spec.size and not rank_env.is_nearby)


def _torchrun() -> RankEnv | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    job = f"{os.environ['TORCHELASTIC_RUN_ID']}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    rank_env = _numbered(TORCHRUN, job, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # It holds MASTER_PORT itself.
        return replace(rank_env, hosts=(os.environ["MASTER_ADDR"],))
    return _with_master(rank_env)


def _by_hand() -> RankEnv | None:
    if not os.environ.get("RANK"):
        return None
    rank_env = _numbered(BY_HAND, "", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    # Container images often come with RANK=0 and WORLD_SIZE=1.
    return (rank_env.size == 1 and (_mpirun() or _srun())) or _with_master(
        replace(rank_env, one_host=False)
    )


def _mpirun() -> RankEnv | None:
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        job = os.environ.get("PMIX_NAMESPACE") or _open_mpi("ess_base_jobid")
        # Open MPI 4 tells where mpirun itself runs, which is rank 0's host unless it has no slot.
        uri = re.search(r"tcp://([\d.,]+):", _open_mpi("orte_hnp_uri"))
        hosts = [host for host in uri[1].split(",") if not host.startswith("127.")] if uri else []
        return _with_master(replace(_numbered("mpirun", job, *names), hosts=tuple(hosts)))
    if "PMI_RANK" in os.environ and "MPI_LOCALRANKID" in os.environ:  # MPICH and Intel MPI.
        local = ("MPI_LOCALRANKID", "MPI_LOCALNRANKS")
        return _with_master(_numbered("mpirun", "", "PMI_RANK", "PMI_SIZE", *local))
    return None


def _open_mpi(parameter: str) -> str:
    return os.environ.get(f"OMPI_MCA_{parameter}", "")


def _srun() -> RankEnv | None:
    # An sbatch script has SLURM_PROCID too, but is not a rank. Nor is a shell from `srun --pty`.
    if "SLURM_STEP_NUM_TASKS" not in os.environ or "SLURM_PTY_PORT" in os.environ:
        return None
    job = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    rank_env = _numbered("srun", job, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "")
    hosts = tuple(filter(None, [first_slurm_host(os.environ.get("SLURM_STEP_NODELIST", ""))]))
    return _with_master(
        replace(rank_env, hosts=hosts, one_host=_number("SLURM_STEP_NUM_NODES", 0) == 1)
    )


def _mlx_launch() -> RankEnv | None:
    if "MLX_RANK" not in os.environ:
        return None
    if ring := _json_file("MLX_HOSTFILE"):
        endpoints = [[endpoint.rpartition(":")[0] for endpoint in rank] for rank in ring]
        job = json.dumps(ring)
    elif devices := _json_file("MLX_IBV_DEVICES"):
        job = os.environ.get("MLX_JACCL_COORDINATOR", "")
        endpoints = [[job.rpartition(":")[0]], *([str(rank)] for rank in range(1, len(devices)))]
    else:
        job = f"{os.environ.get('NCCL_HOST_IP')}:{os.environ.get('NCCL_PORT')}"
        endpoints = [[os.environ.get("NCCL_HOST_IP", "")]] * _number("MLX_WORLD_SIZE", 1)
    rank = _number("MLX_RANK")
    rank_env = RankEnv(
        launcher=MLX_LAUNCH, rank=rank, size=len(endpoints), job=job, hosts=tuple(endpoints[0])
    )
    here = all(host in LOOPBACK_NAMES for hosts in endpoints for host in hosts)
    listeners = tuple(map(tuple, endpoints if ring else endpoints[:1]))
    return _with_master(replace(rank_env, one_host=here, mlx_addresses=listeners))


def first_slurm_host(nodes: str) -> str:
    """`gpu[07-09,12],login` starts with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _with_master(rank_env: RankEnv) -> RankEnv:
    """MASTER_ADDR and MASTER_PORT win over what the launcher offers."""
    if rank_env.size == 1:
        return rank_env
    given = os.environ.get("MASTER_ADDR", "").strip().strip("[]")
    if rank_env.one_host or given in LOOPBACK_NAMES:
        rank_env = replace(rank_env, one_host=True, hosts=("127.0.0.1",))
    elif given:
        rank_env = replace(rank_env, hosts=(given,))
    if not rank_env.hosts:
        raise InputError("Set MASTER_ADDR, on every rank, to the address of rank 0's machine.")
    if os.environ.get("MASTER_PORT") or not rank_env.job:
        if not 0 < (port := _number("MASTER_PORT")) < 1 << 16:
            raise InputError(f"MASTER_PORT must be from 1 to 65535, not {port}.")
        return replace(rank_env, ports=(port,))
    digest = hashlib.sha256(rank_env.job.encode()).digest()
    picks = (int.from_bytes(digest[4 * i : 4 * i + 4], "big") for i in range(DERIVED_TRIES))
    return replace(
        rank_env, ports=tuple(DERIVED_PORTS[pick % len(DERIVED_PORTS)] for pick in picks)
    )


def _numbered(launcher: str, job: str, *variables: str) -> RankEnv:
    rank, size, local_rank, local_size = variables
    return RankEnv(
        launcher=launcher,
        job=job,
        rank=_number(rank),
        size=_number(size),
        local_rank=_number(local_rank, 0),
        one_host=_number(local_size, 0) == _number(size),
    )


def _number(variable: str, default: int | None = None) -> int:
    text = os.environ.get(variable, "").strip()
    if not text and default is None:
        raise InputError(
            f"{variable} is not set. Ranks that are started by hand need RANK, WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT."
        )
    try:
        return int(text or default or 0)
    except ValueError:
        raise InputError(f"{variable} must be a whole number, not {text!r}.") from None


def _json_file(variable: str) -> Any:
    try:
        text = (
            Path(os.environ[variable]).read_text("utf-8").strip() if variable in os.environ else ""
        )
        return json.loads(text) if text else None
    except (OSError, ValueError) as error:
        raise InputError(f"{variable} must name a JSON file: {error}") from None
