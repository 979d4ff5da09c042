"""The settings that every `mlxcluster train` takes."""

import math
from dataclasses import dataclass
from typing import Literal

from mlxcluster import units
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.errors import InputError
from mlxcluster.settings import setting
from mlxcluster.training.tracking import TrackingSettings


@dataclass(frozen=True, kw_only=True)
class TrainSettings(TrackingSettings, ParallelSettings, PlacementSettings):
    """Run."""

    algo: str = setting(
        "grpo",
        "grpo, sft, dpo, distill, pretrain or classify. A value of --parallel is short for that, "
        "with pretrain or classify, whichever fits the model.",
        metavar="NAME",
    )
    steps: int | None = setting(
        None, "The run's total, on a resume too.", at_least=1, replaces=("epochs",)
    )
    epochs: float | None = setting(
        None,
        "Passes over the data, instead of --steps. By default 1.",
        above=0,
        replaces=("steps",),
    )
    max_time: str | None = setting(
        None, "Save and stop after this long, such as 8h, 90m or 1h30m.", metavar="TIME"
    )
    seed: int = setting(0, "Decides the data order, LoRA's start and all sampling.")
    dtype: Literal["auto", "fp32", "bf16"] = setting(
        "auto",
        "For compute and frozen weights; what trains stays fp32. auto is bf16 when that is "
        "faster on every rank.",
    )
    val_steps: int = setting(
        50, "Validate this often, and at the start and the end; 0 for only those.", at_least=0
    )
    checkpoint_steps: int = setting(
        10, "Save this often, and at the end; 0 for only the end.", at_least=0
    )
    keep_checkpoints: int = setting(3, "How many checkpoints to keep; 0 for all.", at_least=0)
    keep_best: bool = setting(
        False,
        "Also keep the step with the best val_reward, val_accuracy, val_loss or val_kl, as best/.",
    )
    out: str | None = setting(
        None, "The run folder. By default checkpoints/MODEL/ALGO-TIME.", metavar="DIR"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.epochs:
            raise InputError("--steps and --epochs exclude each other. Pass one.")
        if self.max_seconds <= 0:
            raise InputError(f"--max-time must be like 8h, 90m or 1h30m, not {self.max_time!r}.")

    @property
    def max_seconds(self) -> float:
        """0 if it cannot be parsed. A number without a unit is not accepted."""
        return math.inf if self.max_time is None else units.seconds_in(self.max_time) or 0.0
