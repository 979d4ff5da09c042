"""Starting a command's ranks, where its flags ask for that."""

import logging
import secrets
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mlxcluster.cluster.launch import ssh
from mlxcluster.cluster.launch.hostfile import read_hostfile
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.cluster.launch.supervisor import (
    Child,
    ProcessTree,
    Timeouts,
    private_folder,
    supervise,
)
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.errors import InputError
from mlxcluster.paths import expanded

log = logging.getLogger(__name__)


def launch(
    settings: PlacementSettings,
    rank_env: RankEnv,
    words: Sequence[str],
    pack: Callable[[], FileBundle],
    timeouts: Timeouts | None = None,
) -> bool:
    """Run `mlxcluster WORDS` once per rank, to its end. False if this process is itself a rank.

    `pack` checks the command's inputs, and gives the files that a node which joins will need.
    """
    ways = {"--local": settings.local, "--hostfile": settings.hostfile, "-n": settings.nodes}
    asked = [flag for flag, given in ways.items() if given]
    if len(asked) > 1:
        raise InputError(f"{' and '.join(asked)} exclude each other. Pass one.")
    if rank_env.spec or not asked:
        return False
    if rank_env.size > 1:
        if rank_env.rank == 0:
            log.warning(f"{asked[0]} is ignored, since this is one of {rank_env.size} ranks.")
        return False

    def start(spec: LaunchSpec) -> Child:
        return Child(spec, start_rank(words, spec))

    secret, timeouts = secrets.token_hex(32), timeouts or Timeouts()
    for_others = [settings.without_passwords(word) for word in words]
    with private_folder() as folder:
        if settings.hostfile:
            hosts = read_hostfile(expanded(settings.hostfile))
            ssh.launch(hosts, for_others, settings, secret, folder, timeouts)
            return True
        entries = settings.entries()
        for entry in entries:
            settings.placement(entry)  # A missing framework is named once, before anything starts.
        if settings.local:
            supervise(local_specs(entries, secret, folder), start, timeouts)
        else:
            from mlxcluster.cluster.launch import launcher  # zeroconf is slow to import.

            launcher.launch(settings, for_others, pack(), folder, start, timeouts)
    return True


def local_specs(
    entries: Sequence[str], secret: str | None, folder: str, node: int = 0, nodes: int = 1
) -> list[LaunchSpec]:
    here = len(entries)
    return [
        LaunchSpec(
            rank=node * here + i,
            size=nodes * here,
            secret=secret,
            folder=folder,
            local_rank=i,
            local_size=here,
            entry=entry,
        )
        for i, entry in enumerate(entries)
    ]


def start_rank(
    words: Sequence[str],
    spec: LaunchSpec,
    variables: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> ProcessTree:
    command = [sys.executable, "-m", "mlxcluster", *words]
    env = {**spec.environment(), **(variables or {})}
    process = subprocess.Popen(command, env=env, cwd=cwd, stdin=subprocess.DEVNULL)
    return ProcessTree(process, process.pid)
