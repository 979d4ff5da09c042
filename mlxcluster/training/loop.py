"""The training loop. A step is a transaction: `committed` moves only once all of it is done.

So whatever ends a run, be it Ctrl-C, a lost rank or an error in a reward, the leader still
holds a whole step, and saves it without anyone's help.
"""

import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlxcluster.algorithms.dp import DataParallel
from mlxcluster.algorithms.objective import Update
from mlxcluster.arrays import Arrays
from mlxcluster.cluster import interrupts
from mlxcluster.collectives import Group
from mlxcluster.errors import ClusterError
from mlxcluster.optim import learning_rate
from mlxcluster.training import replicas, sampler
from mlxcluster.training.application import Plan, Record, Workload
from mlxcluster.training.recorder import CannotWrite, Commit, Recorder

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 20


@dataclass
class Loop:
    plan: Plan
    workload: Workload[Any]
    algorithm: DataParallel[Any]
    group: Group
    xp: Arrays
    committed: Commit
    recorder: Recorder | None  # Only the leader has one.
    _skips_in_a_row: int = 0

    def run(self) -> None:
        try:
            # A run that was stopped while validating makes up for it.
            mine = self.recorder is not None and self.recorder.has_validated(self.committed.step)
            if not self.group.gather_json(mine)[0]:
                self._validate_if_due()
            while self.committed.step < self.plan.total_steps:
                self.committed = self._step(self.committed)
                if self.recorder and self._is_due(self.plan.settings.checkpoint_steps):
                    self.recorder.checkpoint(self.committed)
                self._validate_if_due()
            if self.recorder:
                self.recorder.checkpoint(self.committed)
            self.group.barrier()
        except BaseException as error:
            interrupts.already_stopping()
            self._save_what_stands(error)
            raise

    def _step(self, before: Commit) -> Commit:
        plan, group, step = self.plan, self.group, before.step + 1
        began, sent_before = time.perf_counter(), group.bytes_sent
        group.moment = f" at step {step}"
        lr = learning_rate(plan.settings, step, plan.total_steps)
        draws = sampler.draws(
            plan.settings.seed, plan.examples, before.data_position, plan.examples_per_step
        )

        self._phase("sampling")
        mine = sampler.deal(draws, group.rank, group.size)
        batch, records = self.workload.collect(before.state.params, step, mine)
        self._phase("learning")
        state, updates = before.state, []
        for _ in range(plan.updates_per_step):
            state, update = self.algorithm.step(state, batch, lr)
            updates.append(update)
        line = {"step": step, **self._review(step, updates), "lr": lr}

        if any(
            self._is_due(n, step) for n in (plan.settings.checkpoint_steps, replicas.CHECK_STEPS)
        ):
            state, drifts = replicas.realign(state, group, self.xp)
            line["drift"] = max(drifts)
            log.debug(f"Step {step}: drift from the leader {drifts[group.rank]:.2e}.")
        records = sampler.reassemble(group.gather_json(records))
        line["step_seconds"] = time.perf_counter() - began
        line |= {"world_size": group.size, "bytes_sent": group.bytes_sent - sent_before}
        log.debug(line)
        if self.recorder:
            self.recorder.step(line, records)
        return Commit(step, before.data_position + len(draws), state)

    def _review(self, step: int, updates: Sequence[Update]) -> Record:
        """The updates' mean metrics. A run that only ever skips is stopped."""
        line: Record = {
            name: statistics.fmean(update.metrics[name] for update in updates)
            for name in updates[0].metrics
        }
        reason = next((update.skipped for update in updates if update.skipped), None)
        self._skips_in_a_row = self._skips_in_a_row + 1 if reason else 0
        if self._skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            raise ClusterError(
                f"{MAX_SKIPS_IN_A_ROW} steps in a row were skipped, the last because {reason}. "
                "If it is not finite, lower --lr; if there is no token, raise --max-tokens."
            )
        if reason:
            log.warning(f"Every rank skips the update of step {step}, because {reason}.")
            line["skipped"] = reason
        return line

    def _validate_if_due(self) -> None:
        plan, group, step = self.plan, self.group, self.committed.step
        if not plan.validation_examples or not (step == 0 or self._is_due(plan.settings.val_steps)):
            return
        self._phase("validating")
        group.moment = f" while validating step {step}"
        mine = sampler.deal(range(plan.validation_examples), group.rank, group.size)
        records = group.gather_json(self.workload.validate(self.committed.state.params, mine))
        if self.recorder:
            self.recorder.validation(step, sampler.reassemble(records))

    def _is_due(self, every: int, step: int | None = None) -> bool:
        step = self.committed.step if step is None else step
        return step == self.plan.total_steps or (every > 0 and step % every == 0)

    def _phase(self, what: str) -> None:
        if self.recorder:
            self.recorder.display.phase(what)

    def _save_what_stands(self, error: BaseException) -> None:
        # A run that fails before its first step leaves nothing, so its command can be repeated.
        worth_saving = self.committed.step > 0 or isinstance(error, KeyboardInterrupt)
        if not self.recorder or not worth_saving or isinstance(error, CannotWrite):
            return
        try:
            self.recorder.checkpoint(self.committed)
        except CannotWrite as second_error:
            log.warning(second_error)
        else:
            resume = self.recorder.folder.resume_command
            log.info(f"Step {self.committed.step} is saved. To go on: {resume}")
