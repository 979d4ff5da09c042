"""What an application gives the loop. It is found by the `mlxcluster.applications` entry point."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeAlias

from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.auto import lay_out_segments
from mlxcluster.algorithms.layout import Layout, RingLayout
from mlxcluster.algorithms.nodes import NodeProbe
from mlxcluster.algorithms.objective import Objective
from mlxcluster.algorithms.rings import lay_out_model
from mlxcluster.algorithms.scorer import lay_out_with_scorer
from mlxcluster.algorithms.segment_runner import SegmentRunner
from mlxcluster.arrays import Backend, Params
from mlxcluster.collectives import Group
from mlxcluster.data.locate import table_files
from mlxcluster.data.source import SourceSettings
from mlxcluster.lm.footprint import Demand
from mlxcluster.models.segments import Fetch, SegmentedModel, Tensor, outline
from mlxcluster.optim import State
from mlxcluster.training.checkpoints import Checkpoint
from mlxcluster.training.run_folder import RunFolder
from mlxcluster.training.sampler import Draw
from mlxcluster.training.settings import TrainSettings

Record: TypeAlias = dict[str, Any]
Records: TypeAlias = list[list[Record]]  # For each example, what the run folder keeps of it.
# Text to show the user: plain paragraphs, by heading.
Summary: TypeAlias = dict[str, str]


class Workload(abc.ABC):
    """A model and its data. It outlives groups, and no result may depend on the rank."""

    objective: Objective[Any]
    tensors: Mapping[str, Tensor]
    keeps_records = False
    # Of a split language model: the rank of each trainable tensor that is not on all.
    owners: Mapping[str, int] = MappingProxyType({})

    def load(self, layout: RingLayout, group: Group) -> None:  # noqa: B027
        """Take this rank's part of a language model. Only then are `tensors` known."""

    @abc.abstractmethod
    def initial(self) -> Fetch:
        """The tensors at step 0."""

    def check_fleet(self, weights: Params, group: Group) -> None:  # noqa: B027
        """Raise on every rank unless all compute the same model, as our own segments do."""

    def begin(self, positions: range) -> None:  # noqa: B027
        """Before `collect`: the whole step's place in the data order, over all ranks."""

    @abc.abstractmethod
    def collect(
        self, weights: Params, step: int, draws: Sequence[Draw], group: Group | None = None
    ) -> tuple[Any, Records]:
        """A micro-batch of at least one example, and the records of each draw."""

    def tokens(self, batch: Any, records: Records) -> int:
        """A batch's tokens without padding, for tokens per second. 0 if it is not text."""
        return 0

    def measure(self, records: Records) -> Record:
        """A step's metrics, from all ranks' records."""
        return {}

    @abc.abstractmethod
    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        """Every rank takes part, and gets the same answer."""

    @abc.abstractmethod
    def save(self, fetch: Fetch, folder: Path) -> None:
        """`fetch` gives any trainable tensor or buffer, perhaps from other ranks."""

    @abc.abstractmethod
    def saved(self, folder: Path) -> Fetch:
        """The tensors that `save` wrote there."""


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
    build: Callable[[Backend, str], Workload]
    # Whether the workload divides a step among the ranks itself. Then every rank's `collect` gets
    # all the examples and the group, and gives the records of all.
    joint: bool = False
    # What the layout is made from: a language model's demand, or else a model of segments, if that
    # is known before it is built.
    demand: Demand | None = None
    model: SegmentedModel | None = None
    resume: Checkpoint | None = None

    @property
    def total_steps(self) -> int:
        """Epochs count examples, since steps before a resume may have had another batch size."""
        saved = self.resume and self.resume.manifest
        done, position = (saved.step, saved.data_position) if saved else (0, 0)
        left = max(0.0, (self.settings.epochs or 1) * self.examples - position)
        return self.settings.steps or done + math.ceil(left / self.examples_per_step)

    def layout(self, dtype: str, probe: NodeProbe, build: Callable[[], Workload]) -> Layout:
        """The run's and the dry run's. `build` is for a model that is not known before."""
        if self.demand:
            lay_out = lay_out_with_scorer if self.demand.scorer else lay_out_model
            return lay_out(self.demand, self.settings, dtype, probe)
        if not (model := self.model):
            workload = build()
            model = outline([tensor.size for tensor in workload.tensors.values()])
            if isinstance(workload.objective, SegmentRunner):
                model = workload.objective.model
        return lay_out_segments(model, self.settings, self.examples_per_step, dtype, probe)

    def overview(self, ranks: str, folder: RunFolder) -> Summary:
        steps = f"{self.total_steps}, each {self.step_summary}"
        return self.summary | {"Steps": steps, "Ranks": ranks, "Out": str(folder.path)}


@dataclass(frozen=True, kw_only=True)
class Application:
    settings: type[TrainSettings]
    # Settings that a resume cannot change, because what is saved depends on them.
    fixed: tuple[str, ...]
    recipes: Path
    # The recipe to use when no data is named, if it has any of its own.
    first_run: str | None
    plan: Callable[[Any], Plan]
    outcome: Callable[[RunFolder], Summary]
    # Whether `--algo fsdp` and its like mean this one, given --model and --data.
    fits: Callable[[str | None, str | None], bool] | None = None
    # The files that it reads from a --data folder, which are sent to nodes that join.
    data_files: Callable[[SourceSettings], list[Path]] = table_files
