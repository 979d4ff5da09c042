"""The training loop. A round is a transaction: `committed` moves only once all of it is done.

A round is one step, unless the algorithm is asynchronous. So whatever ends a run, be it Ctrl-C, a
lost rank or an error in a reward, the leader still holds a whole step. Unless that is sharded, it
saves it without anyone's help.
"""

import logging
import time
from dataclasses import dataclass
from functools import partial

from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.objective import Update
from mlxcluster.cluster import interrupts
from mlxcluster.errors import ClusterError
from mlxcluster.training import replicas
from mlxcluster.training.application import Plan, Record
from mlxcluster.training.course import Course, Records
from mlxcluster.training.feed import RoundFeed
from mlxcluster.training.recorder import CannotWrite, Commit, Recorder

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 20


@dataclass
class Loop:
    plan: Plan
    course: Course
    algorithm: Algorithm
    committed: Commit
    recorder: Recorder | None  # Only the leader has one.
    _skips_in_a_row: int = 0

    def run(self) -> None:
        settings, group = self.plan.settings, self.algorithm.group
        try:
            # A run that was stopped while validating makes up for it.
            step = self.committed.step
            is_done = group.gather_json(self.recorder and self.recorder.has_validated(step))[0]
            if not is_done and (step == 0 or self._is_due(settings.val_steps, _just(step))):
                self._validate()
            while self.committed.step < self.plan.total_steps:
                steps = self._next_round()
                self.committed = self._round(self.committed, steps)
                if self._is_due(settings.checkpoint_steps, steps):
                    self._checkpoint()
                if self._is_due(settings.val_steps, steps):
                    self._validate()
            self._checkpoint()
            group.barrier()
        except BaseException as error:
            interrupts.already_stopping()
            self._save_what_stands(error)
            raise

    def _next_round(self) -> range:
        settings, done, total = self.plan.settings, self.committed.step, self.plan.total_steps
        periods = filter(None, (settings.checkpoint_steps, settings.val_steps))
        pause = min([total, *(done + every - done % every for every in periods)])
        return self.algorithm.round(done + 1, pause)[: total - done]

    def _round(self, before: Commit, steps: range) -> Commit:
        algorithm, group, count = self.algorithm, self.algorithm.group, len(steps)
        began, sent_before = time.perf_counter(), group.bytes_sent
        group.moment = f" at step {steps[0]}" if count == 1 else f" in steps {steps[0]}-{steps[-1]}"
        feed = RoundFeed(self.plan, self.course, steps, before.data_position, self._phase)
        state, updates = algorithm.advance(before.state, steps, feed)
        lines = [
            {"step": step, **self._review(step, update), "lr": feed.lr(step)}
            for step, update in zip(steps, updates, strict=True)
        ]

        periods = (self.plan.settings.checkpoint_steps, replicas.CHECK_STEPS)
        if algorithm.twins() and any(self._is_due(every, steps) for every in periods):
            state, drifts = replicas.realign(state, algorithm.twins(), group, algorithm.xp)
            lines[-1]["drift"] = max(drifts)
            log.debug(f"Step {steps[-1]}: drift from the leader {drifts[group.rank]:.2e}.")
        by_step = feed.records(group)
        seconds, sent = time.perf_counter() - began, group.bytes_sent - sent_before
        for i, (line, update, records) in enumerate(zip(lines, updates, by_step, strict=True)):
            line |= {"step_seconds": seconds / count, "world_size": group.size}
            line["bytes_sent"] = (sent + i) // count  # A round's are spread over its steps.
            self._report(line | self.course.measure(records), records, update)
        return Commit(steps[-1], feed.position(steps.stop), state)

    def _review(self, step: int, update: Update) -> Record:
        """The update's metrics. A run that only ever skips is stopped."""
        reason = update.skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if reason else 0
        if self._skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            raise ClusterError(
                f"{MAX_SKIPS_IN_A_ROW} steps in a row were skipped, the last because {reason}. "
                "If it is not finite, lower --lr; if there is no token, raise --max-tokens."
            )
        if reason:
            log.warning(f"Every rank skips the update of step {step}, because {reason}.")
            return {**update.metrics, "skipped": reason}
        return update.metrics

    def _report(self, line: Record, records: Records, update: Update) -> None:
        log.debug(line)
        if self.recorder:
            self.recorder.step(line, records, update.layer_norms)

    def _validate(self) -> None:
        if not (examples := self.plan.validation_examples):
            return
        step = self.committed.step
        self._phase("validating")
        self.algorithm.group.moment = f" while validating step {step}"
        metrics, records = self.course.validate(self.algorithm, self.committed.state, examples)
        if self.recorder:
            self.recorder.validation({"step": step} | metrics, records)

    def _checkpoint(self) -> None:
        commit = self.committed
        save = partial(self.recorder.checkpoint, commit) if self.recorder else None
        self.algorithm.group.moment = f" while saving step {commit.step}"
        self.algorithm.lend(commit.state, save)

    def _is_due(self, every: int, steps: range) -> bool:
        is_last = steps[-1] == self.plan.total_steps
        return is_last or (every > 0 and any(step % every == 0 for step in steps))

    def _phase(self, what: str) -> None:
        if self.recorder:
            self.recorder.display.phase(what)

    def _save_what_stands(self, error: BaseException) -> None:
        # A run that fails before its first step leaves nothing, so its command can be repeated.
        worth_saving = self.committed.step > 0 or isinstance(error, KeyboardInterrupt)
        if not (recorder := self.recorder) or not worth_saving or isinstance(error, CannotWrite):
            return
        try:
            if self.algorithm.holds_all(0):
                self._checkpoint()
        except CannotWrite as second_error:
            log.warning(second_error)
            return
        if (step := recorder.saved_step) is not None:
            log.info(f"Step {step} is saved. To go on: {recorder.folder.resume_command}")


def _just(step: int) -> range:
    return range(step, step + 1)
