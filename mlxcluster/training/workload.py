"""`Workload`: the loop's one interface to unsplit and segmented workloads. It outlives groups."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.objective import Objective
from mlxcluster.algorithms.segment_runner import SegmentRunner
from mlxcluster.arrays import Backend, Host, Params
from mlxcluster.collectives import Group
from mlxcluster.models.segments import Context, Fetch, Tensor
from mlxcluster.optim import State
from mlxcluster.training import sampler
from mlxcluster.training.application import Record, UnsplitWorkload
from mlxcluster.training.sampler import Draw
from mlxcluster.training.segmented import SegmentedWorkload

Records = list[list[Record]]  # For each example, what the run folder keeps of it.


class Workload(Protocol):
    objective: Objective[Any]
    tensors: Mapping[str, Tensor]
    keeps_records: bool
    has_initial: bool

    def initial(self) -> Fetch:
        """The tensors at step 0."""

    def drop_initial(self) -> None: ...
    def check_fleet(self, weights: Params, group: Group) -> None: ...
    def saved(self, folder: Path) -> Fetch: ...
    def save(self, fetch: Fetch, folder: Path) -> None: ...
    def batch(
        self, step: int, draws: Sequence[Draw], weights: Params, group: Group | None
    ) -> tuple[Any, Records]: ...
    def measure(self, records: Records) -> Record: ...
    def tokens(self, batch: Any, records: Records) -> int: ...

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        """Every rank takes part, and gets the same answer."""


def as_workload(
    workload: UnsplitWorkload[Any] | SegmentedWorkload,
    xp: Backend,
    dtype: str,
    seed: int,
    *,
    joint: bool = False,
) -> Workload:
    if isinstance(workload, SegmentedWorkload):
        return _Segmented(workload, xp, dtype, seed)
    return (_Joint if joint else _Unsplit)(workload, xp)


class _Unsplit:
    keeps_records = has_initial = True

    def __init__(self, workload: UnsplitWorkload[Any], xp: Backend) -> None:
        self._workload, self._xp = workload, xp
        self.objective: Objective[Any] = workload
        self._start = workload.initial_params()
        self.tensors: Mapping[str, Tensor] = {
            name: Tensor(tuple(x.shape)) for name, x in self._start.items()
        }

    def initial(self) -> Fetch:
        start = self._start
        self.drop_initial()
        return self._emptying(start)

    def drop_initial(self) -> None:
        """Free the initial weights, which for a large model are too big to keep."""
        self._start, self.has_initial = {}, False

    def check_fleet(self, weights: Params, group: Group) -> None:
        self._workload.check_fleet(weights, group)

    def tokens(self, batch: Any, records: Records) -> int:
        return self._workload.tokens(batch, records)

    def saved(self, folder: Path) -> Fetch:
        return self._emptying(self._workload.load(folder))

    def save(self, fetch: Fetch, folder: Path) -> None:
        self._workload.save({name: self._xp.asarray(fetch(name)) for name in self.tensors}, folder)

    def batch(
        self, step: int, draws: Sequence[Draw], weights: Params, group: Group | None
    ) -> tuple[Any, Records]:
        return self._workload.collect(weights, step, draws)

    def measure(self, records: Records) -> Record:
        return self._workload.measure(records, validation=False)

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        group = algorithm.group
        mine = sampler.round_robin(range(examples), group.rank, group.size)
        by_rank = group.gather_json(self._workload.validate(algorithm.weights(state), mine))
        records = sampler.reassemble(by_rank)
        return self._workload.measure(records, validation=True), records

    def _emptying(self, params: Params) -> Fetch:
        return lambda name: self._xp.to_host(params.pop(name))


class _Joint(_Unsplit):
    _workload: Any

    def batch(
        self, step: int, draws: Sequence[Draw], weights: Params, group: Group | None
    ) -> tuple[Any, Records]:
        return self._workload.collect(weights, step, draws, group=group)

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        weights = algorithm.weights(state)
        records = self._workload.validate(weights, range(examples), group=algorithm.group)
        return self._workload.measure(records, validation=True), records


class _Segmented:
    keeps_records, has_initial = False, True

    def __init__(self, workload: SegmentedWorkload, xp: Backend, dtype: str, seed: int) -> None:
        self._workload, self._xp, self._seed = workload, xp, seed
        self.objective: Objective[Any] = SegmentRunner(workload.model, xp, dtype)
        self.tensors = workload.model.tensors

    def initial(self) -> Fetch:
        return self._workload.model.initial

    def drop_initial(self) -> None:
        """Nothing to free: they are made a tensor at a time."""

    def check_fleet(self, weights: Params, group: Group) -> None:
        self._workload.check_fleet(group)

    def tokens(self, batch: Any, records: Records) -> int:
        return self._workload.tokens(batch.batch)

    def saved(self, folder: Path) -> Fetch:
        return lambda name: self._workload.load(folder, name)

    def save(self, fetch: Fetch, folder: Path) -> None:
        def any_tensor(name: str) -> Host:
            return (self.initial() if self.tensors[name].role == "frozen" else fetch)(name)

        self._workload.save(any_tensor, folder)

    def batch(
        self, step: int, draws: Sequence[Draw], weights: Params, group: Group | None
    ) -> tuple[Any, Records]:
        seed = hash((self._seed, draws[0].position)) % 2**32
        return Context(self._xp, self._workload.batch(step, draws), True, seed), []

    def measure(self, records: Records) -> Record:
        return {}

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        means = algorithm.evaluate(
            state, examples, lambda some: Context(self._xp, self._workload.held_out(some), False)
        )
        return {f"val_{name}": mean for name, mean in means.items()}, []
