"""Starting a command's ranks, where its flags ask for that."""

import functools
import logging
from collections.abc import Callable, Sequence

from mlxcluster.cluster.launch import ssh
from mlxcluster.cluster.launch.hostfile import read_hostfile
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.launch.supervisor import Timeouts, private_folder, run_local, start_rank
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

    timeouts = timeouts or Timeouts()
    for_others = [settings.without_passwords(word) for word in words]
    if settings.hostfile:
        hosts = read_hostfile(expanded(settings.hostfile))
        with private_folder() as folder:
            ssh.launch(hosts, for_others, settings, folder, timeouts)
        return True
    entries, start = settings.entries(), functools.partial(start_rank, words)
    for entry in entries:
        settings.placement(entry)  # A missing framework is named once, before anything starts.
    if settings.local:
        run_local(entries, start, timeouts)
    else:
        from mlxcluster.cluster.launch import launcher  # zeroconf is slow to import.

        with private_folder() as folder:
            launcher.launch(settings, for_others, pack(), folder, start, timeouts)
    return True
