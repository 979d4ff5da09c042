"""The feed of batches and learning rates for one round of steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlxcluster import cancel
from mlxcluster.arrays import Params
from mlxcluster.cluster import telemetry
from mlxcluster.collectives import Group
from mlxcluster.optim import learning_rate
from mlxcluster.training import sampler
from mlxcluster.training.application import Plan, Record, Records, Workload


@dataclass
class RoundFeed:
    plan: Plan
    workload: Workload
    steps: range
    data_position: int  # Of the round's first step.
    phase: Callable[[str], None]
    tokens: int = 0  # How many this rank has processed.
    _records: list[tuple[int, list[Record]]] = field(default_factory=list)  # By position.

    def lr(self, step: int) -> float:
        return learning_rate(self.plan.settings, step, self.plan.total_steps)

    def batch(self, step: int, examples: range, weights: Params, group: Group | None = None) -> Any:
        cancel.check()
        plan, start = self.plan, self.position(step) + examples.start
        draws = sampler.draws(plan.settings.seed, plan.examples, start, len(examples))
        if self.workload.keeps_records:
            self.phase("sampling")
        self.workload.begin(range(self.position(step), self.position(step + 1)))
        batch, records = self.workload.collect(weights, step, draws, group)
        if not (group and group.rank):
            self._records += enumerate(records, start)
        if group:
            records = [[x for x in some if x.get("rank", 0) == group.rank] for some in records]
        self.tokens += self.workload.tokens(batch, records)
        self.phase("learning" if len(self.steps) == 1 else f"at step {step}")
        return batch

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        """Update the dashboard only. The metrics are written when the round ends."""
        telemetry.update(step=step, loss=metrics.get("loss"))

    def position(self, step: int) -> int:
        return self.data_position + (step - self.steps.start) * self.plan.examples_per_step

    def records(self, group: Group) -> list[Records]:
        """All ranks' records, by step. An example that was taken twice appears once."""
        if not self.workload.keeps_records:
            return [[] for _ in self.steps]
        found = dict(pair for theirs in group.gather_json(self._records) for pair in theirs)
        spans = (range(self.position(step), self.position(step + 1)) for step in self.steps)
        return [[found[position] for position in span] for span in spans]
