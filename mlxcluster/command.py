"""A command other than `train`: its settings, and a function that each of its ranks runs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mlxcluster.arrays import DTYPES, Backend, load_backend
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.placement import Placement
from mlxcluster.collectives import Group
from mlxcluster.settings import Settings
from mlxcluster.tui.progress import Progress

if TYPE_CHECKING:
    from mlxcluster.algorithms.fleet_predictor import FleetPredictor, PredictorSettings
    from mlxcluster.algorithms.nodes import Measurement
    from mlxcluster.lm.footprint import Demand

log = logging.getLogger(__name__)


@dataclass
class Session:
    """What a rank works with. Only the leader's display shows anything."""

    group: Group
    display: Progress
    placement: Callable[[], Placement]
    rank_env: RankEnv = field(default_factory=RankEnv)
    _measured: Measurement | None = None

    @functools.cached_property
    def xp(self) -> Backend:
        """Loaded on first use, since some commands need no framework."""
        placement = self.placement()
        return load_backend(placement.backend, placement.device)

    def settle_dtype(self, asked: str) -> str:
        """A collective. `auto` is bf16 on GPUs, and with any CPU fp32, which its kernels need."""
        if asked != "auto":
            return asked
        is_half = not self.xp.as_cpu and self.xp.fast_bfloat16()
        return "bf16" if all(self.group.gather_json(is_half)) else "fp32"

    def load(self, demand: Demand, settings: PredictorSettings, dtype: str) -> FleetPredictor:
        """A collective. Drop one model before loading the next, which may take all the memory."""
        # Lazy, so that commands with no model start sooner.
        from mlxcluster.algorithms.fleet_predictor import FleetPredictor
        from mlxcluster.algorithms.nodes import measure
        from mlxcluster.lm.model import free_unused_models

        if self._measured:
            free_unused_models()
        self._measured = self._measured or measure(self.xp, settings.allowed_bytes())
        dtype = DTYPES[self.settle_dtype(dtype)]
        model = FleetPredictor(demand, settings, dtype, self.xp, self.group, self._measured)
        if (layout := model.replica.layout).is_split and self.group.rank == 0:
            stages = "; ".join(layout.stages())
            log.info(f"{demand.source.name} runs as {layout.describe()}. {stages}.")
        return model


@dataclass(frozen=True)
class Command:
    description: str
    settings: type[Settings]
    run: Callable[[Any, Session], None]
    # Checks the settings early, before the user sets up other machines.
    check: Callable[[Any], object] = lambda settings: None
    # Arguments that its launcher adds for the ranks, which have no standard input.
    arguments_for_ranks: Callable[[Any], list[str]] = lambda settings: []
    # Whether it is long-running, and so has a dashboard and can be stopped.
    is_watched: bool = False
    # Defaults for the environment of the ranks that --local starts.
    local_variables: Mapping[str, str] = field(default_factory=dict)
