"""One group's training loop. A round is a transaction: `committed` advances once it is complete.

A round is one step, unless the algorithm is asynchronous. So whatever ends a group, be it Ctrl-C,
a lost rank or an error in a reward, each rank still holds its part of a whole step.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.objective import Update
from mlxcluster.cluster import telemetry
from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.cluster.launch.interrupts import Deferral
from mlxcluster.errors import ClusterError
from mlxcluster.training import best, replicas
from mlxcluster.training.application import Plan, Record, Workload
from mlxcluster.training.copies import Copies
from mlxcluster.training.feed import RoundFeed
from mlxcluster.training.recorder import CannotWrite, Commit, Display, JournalEntry

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 20

# Takes each line of metrics, and the norm of each layer's gradient.
Track: TypeAlias = Callable[[Record, Mapping[str, float]], None]


@dataclass(kw_only=True)
class Loop:
    plan: Plan
    workload: Workload
    algorithm: Algorithm
    committed: Commit
    fleet: Fleet
    copies: Copies
    display: Display
    track: Track | None
    deadline: float  # As time.time().
    # Whether a resume reads the checkpoint on every host, rather than sending it.
    resumes_everywhere: bool
    _skips_in_a_row: int = 0
    _deferral: Deferral = field(default_factory=Deferral)

    def run(self) -> None:
        # A state that is sharded can only be saved together, so Ctrl-C waits for the step's end.
        with contextlib.nullcontext() if self.algorithm.holds_all(0) else self._deferral:
            self._run()

    def _run(self) -> None:
        settings, fleet, step = self.plan.settings, self.fleet, self.committed.step
        self._make_safe()
        # Repeat a validation that was interrupted.
        recorder = self.copies.recorder
        is_done = fleet.group.gather_json(recorder.is_writer and recorder.has_validated(step))[0]
        if not is_done and (step == 0 or self._is_due(settings.val_steps, range(step, step + 1))):
            self._validate()
        while self.committed.step < self.plan.total_steps and not fleet.is_stopping:
            if fleet.has_newcomers and not self.algorithm.holds_all(0):
                self._checkpoint()  # The new group reshards from this checkpoint.
            fleet.admit_newcomers()
            leavers = self._round(steps := self._next_round())
            if fleet.group.rank in leavers:
                self._deferral.hold()
            if leavers or self._is_due(settings.checkpoint_steps, steps):
                self._checkpoint()
            if leavers and self._deferral.is_asked:
                return
            if self._is_due(settings.val_steps, steps):
                self._validate()
        self._checkpoint()
        if self.resumes_everywhere:
            self.copies.spread_checkpoint(to_all=True)
        if self.committed.step < self.plan.total_steps:
            telemetry.update(stop=True)
        fleet.admit_before_exit()

    @property
    def holds_all(self) -> bool:
        return self.algorithm.holds_all(self.algorithm.group.rank)

    def save_alone(self) -> int | None:
        """Save what this rank can without the group. Returns the newest saved step."""
        commit, recorder = self.committed, self.copies.recorder
        if not recorder.may_write:
            return None
        try:
            if self.holds_all:
                recorder.end_journals_at(commit.step, commit.last)
                recorder.checkpoint(commit, self.workload, self.algorithm.source(commit.state))
        except CannotWrite as error:
            log.warning(error)
            return None
        return recorder.saved_step

    def _next_round(self) -> range:
        settings, done, total = self.plan.settings, self.committed.step, self.plan.total_steps
        periods = filter(None, (settings.checkpoint_steps, settings.val_steps))
        pause = min([total, *(done + every - done % every for every in periods)])
        return self.algorithm.round(done + 1, pause)[: total - done]

    def _round(self, steps: range) -> list[int]:
        """Train and commit one round. Returns the ranks that have asked to leave."""
        algorithm, group, count = self.algorithm, self.algorithm.group, len(steps)
        began, sent_before = time.perf_counter(), group.bytes_sent
        group.moment = f" at step {steps[0]}" if count == 1 else f" in steps {steps[0]}-{steps[-1]}"
        feed = RoundFeed(self.plan, self.workload, steps, self.committed.data_position, self._phase)
        state, updates = algorithm.advance(self.committed.state, steps, feed)
        lines = [
            {"step": step, **self._review(step, update), "lr": feed.lr(step)}
            for step, update in zip(steps, updates, strict=True)
        ]

        periods = (self.plan.settings.checkpoint_steps, replicas.CHECK_STEPS)
        if algorithm.replicated_parameters() and any(
            self._is_due(every, steps) for every in periods
        ):
            drifts = replicas.realign(state, algorithm.replicated_parameters(), group, algorithm.xp)
            lines[-1]["drift"] = max(drifts)
            log.debug(f"Step {steps[-1]}: drift from the leader {drifts[group.rank]:.2e}.")
        by_step = feed.records(group)
        seconds, sent = time.perf_counter() - began, group.bytes_sent - sent_before
        for i, (line, records) in enumerate(zip(lines, by_step, strict=True)):
            line |= {"step_seconds": seconds / count, "world_size": group.size}
            line["bytes_sent"] = (sent + i) // count  # Spread evenly over the round's steps.
            line.update(self.workload.measure(records))

        # All take the leader's lines, so that all folders hold the same bytes.
        is_late = time.time() > self.deadline
        mine = [None if group.rank else lines, self._deferral.is_asked]
        shared = self.fleet.share(mine, stop=is_late)
        entries = [*map(JournalEntry, shared[0][0], by_step)]
        self.committed = Commit(steps[-1], feed.position(steps.stop), state, entries)
        telemetry.update(tokens_per_s=feed.tokens / seconds or None)
        for entry, update in zip(entries, updates, strict=True):
            self._report(entry, update.layer_norms)
        telemetry.samples(record for records in by_step[-1] for record in records)
        return [rank for rank, (_, is_leaving) in enumerate(shared) if is_leaving]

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

    def _report(self, entry: JournalEntry, layer_norms: Mapping[str, float]) -> None:
        log.debug(entry.line)
        self.copies.recorder.write(entry)
        self.display.metrics(entry.line)
        telemetry.metrics(entry.line)
        if self.track:
            self.track(entry.line, layer_norms)

    def _validate(self) -> None:
        if not (examples := self.plan.validation_examples):
            return
        step = self.committed.step
        self._phase("validating")
        self.algorithm.group.moment = f" while validating step {step}"
        metrics, records = self.workload.validate(self.algorithm, self.committed.state, examples)
        if self.plan.settings.keep_best:
            self._keep_if_best(metrics)
        self._report(JournalEntry({"step": step} | metrics, records), {})

    def _keep_if_best(self, metrics: Record) -> None:
        recorder, group = self.copies.recorder, self.algorithm.group
        if group.gather_json(group.rank == 0 and best.is_beaten(recorder.folder, metrics))[0]:
            self._checkpoint()
            if recorder.may_write and recorder.saved_step == self.committed.step:
                best.mark(recorder.folder, self.committed.step)

    def _checkpoint(self) -> None:
        commit, algorithm, recorder = self.committed, self.algorithm, self.copies.recorder
        self._phase("saving")
        algorithm.group.moment = f" while saving step {commit.step}"
        save = partial(recorder.checkpoint, commit, self.workload)
        if not algorithm.replicated:
            algorithm.gather_state(commit.state, None if algorithm.group.rank else save)
            self.copies.spread_checkpoint()
        elif recorder.wants_checkpoints and recorder.may_write:
            save(algorithm.source(commit.state))

    def _make_safe(self) -> None:
        """Checkpoint if a folder has just become a holder, or its history was superseded."""
        copies, group = self.copies, self.algorithm.group
        if not copies.are_several:
            return
        if self.plan.settings.keep_best:
            copies.spread_best()
        saved = copies.saved_steps()
        if any(group.gather_json(copies.recorder.is_writer and bool(copies.recorder.superseded))):
            self._checkpoint()
            copies.recorder.drop_superseded()
        elif not self.algorithm.replicated:
            copies.spread_checkpoint()
        elif saved[group.rank] < max(saved):
            self._checkpoint()

    def _is_due(self, every: int, steps: range) -> bool:
        is_last = steps[-1] == self.plan.total_steps
        return is_last or (every > 0 and any(step % every == 0 for step in steps))

    def _phase(self, what: str) -> None:
        self.display.phase(what)
        telemetry.update(status=what)
