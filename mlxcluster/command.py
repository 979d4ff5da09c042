"""A command other than `train`: its settings, and a function that each of its ranks runs."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxcluster.arrays import Backend, load_backend
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.placement import Placement
from mlxcluster.collectives import Group
from mlxcluster.settings import Settings
from mlxcluster.tui.progress import Progress


@dataclass
class Session:
    """What a rank works with. Only the leader's display shows anything."""

    group: Group
    display: Progress
    placement: Callable[[], Placement]
    rank_env: RankEnv = field(default_factory=RankEnv)

    @functools.cached_property
    def xp(self) -> Backend:
        """Loaded on first use, since some commands need no framework."""
        placement = self.placement()
        return load_backend(placement.backend, placement.device)


@dataclass(frozen=True)
class Command:
    description: str
    settings: type[Settings]
    run: Callable[[Any, Session], None]
    # Checks the settings early, before the user sets up other machines.
    check: Callable[[Any], object] = lambda settings: None
    # Whether it is long-running, and so has a dashboard and can be stopped.
    is_watched: bool = False
    # Defaults for the environment of the ranks that --local starts.
    local_variables: Mapping[str, str] = field(default_factory=dict)
