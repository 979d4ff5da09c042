"""What an application gives the loop. It is found by the `mlxcluster.applications` entry point."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

from mlxcluster.algorithms.objective import Objective
from mlxcluster.arrays import Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.data.locate import table_files
from mlxcluster.data.source import SourceSettings
from mlxcluster.models.segments import SegmentedModel
from mlxcluster.training.checkpoints import Checkpoint
from mlxcluster.training.run_folder import RunFolder
from mlxcluster.training.sampler import Draw
from mlxcluster.training.segmented import SegmentedWorkload
from mlxcluster.training.settings import TrainSettings

Batch = TypeVar("Batch")
Record: TypeAlias = dict[str, Any]
# Text to show the user: plain paragraphs, by heading.
Summary: TypeAlias = dict[str, str]


class UnsplitWorkload(Objective[Batch], Protocol[Batch]):
    """A workload that holds the whole model on each rank, unlike a `SegmentedWorkload`.

    No result may depend on which rank did which example.
    """

    def initial_params(self) -> Params: ...

    def check_fleet(self, params: Params, group: Group) -> None:
        """Raise on every rank unless all compute the same model."""

    def collect(
        self, params: Params, step: int, draws: Sequence[Draw]
    ) -> tuple[Batch, list[list[Record]]]:
        """This rank's batch, and for each draw what the run folder should keep of it."""

    def tokens(self, batch: Batch, records: Sequence[Sequence[Record]]) -> int:
        """How many tokens this rank processed, for its tokens per second."""

    def validate(self, params: Params, examples: Sequence[int]) -> list[list[Record]]: ...

    def measure(self, records: Sequence[Sequence[Record]], *, validation: bool) -> Record:
        """Metrics from all ranks' records."""

    def save(self, params: Params, folder: Path) -> None: ...
    def load(self, folder: Path) -> Params: ...


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A run with its inputs read and checked, before any weights are loaded."""

    settings: TrainSettings  # With every default filled in.
    model_name: str
    examples: int
    examples_per_step: int
    per_step_flag: str
    updates_per_step: int
    validation_examples: int
    # Hashes of the model and the data, which every rank must share.
    fingerprints: Mapping[str, str]
    summary: Summary
    step_summary: str
    preview: Summary
    # The string is the dtype.
    build: Callable[[Backend, str], UnsplitWorkload[Any] | SegmentedWorkload]
    # Whether the workload divides a step among the ranks itself. Then every rank's `collect` and
    # `validate` get all the examples and `group=`, and give the records of all.
    joint: bool = False
    # For the forecast of memory and traffic, if it is known before loading.
    model: SegmentedModel | None = None
    outline: SegmentedModel | None = None  # Otherwise, a model with only the tensors' sizes.
    resume: Checkpoint | None = None

    @property
    def total_steps(self) -> int:
        """Epochs count examples, since steps before a resume may have had another batch size."""
        saved = self.resume and self.resume.manifest
        done, position = (saved.step, saved.data_position) if saved else (0, 0)
        left = max(0.0, (self.settings.epochs or 1) * self.examples - position)
        return self.settings.steps or done + math.ceil(left / self.examples_per_step)

    def overview(self, ranks: str, folder: RunFolder) -> Summary:
        steps = f"{self.total_steps}, each {self.step_summary}"
        ranks += f", by {self.settings.strategy}" * (self.settings.parallel != "dp")
        return self.summary | {"Steps": steps, "Ranks": ranks, "Out": str(folder.path)}


@dataclass(frozen=True, kw_only=True)
class Application:
    settings: type[TrainSettings]
    # Settings that a resume cannot change, because the saved tensors depend on them.
    fixed: tuple[str, ...]
    recipes: Path
    # The recipe to use when no data is named.
    first_run: str
    plan: Callable[[Any], Plan]
    outcome: Callable[[RunFolder], Summary]
    # Whether `--algo fsdp` and its like mean this one, given --model and --data.
    fits: Callable[[str | None, str | None], bool] | None = None
    # The files that it reads from a --data folder, which are sent to nodes that join.
    data_files: Callable[[SourceSettings], list[Path]] = table_files
