"""Recovery: bringing a new group to one committed state, at the start or after a membership change.

All continue from the latest step that any rank holds whole: in memory, or else in a checkpoint, or
else the run's start. That rank's journals become everyone's. So when two halves that both continued
merge, the one that is further along wins.
"""

import logging
from dataclasses import dataclass

from mlxcluster.algorithms import Algorithm, Source
from mlxcluster.arrays import Backend
from mlxcluster.cluster import telemetry
from mlxcluster.cluster.elastic.fleet import Fleet, Newest
from mlxcluster.collectives import messages
from mlxcluster.optim import State
from mlxcluster.training.application import Workload
from mlxcluster.training.checkpoints import Checkpoint, find_checkpoint
from mlxcluster.training.copies import Copies
from mlxcluster.training.loop import Loop
from mlxcluster.training.recorder import Commit, JournalEntry, restore
from mlxcluster.transport.mailbox import Message

log = logging.getLogger(__name__)


@dataclass
class Recovery:
    fleet: Fleet
    xp: Backend
    algorithm: Algorithm  # For the new group.
    copies: Copies
    workload: Workload
    resume: Checkpoint | None
    mine: Loop | None  # The loop of this rank's previous group.

    def run(self) -> Commit:
        group, mine = self.algorithm.group, self.mine
        reached = group.gather_json(mine.committed.step if mine else -1)
        held = self._step_in_memory()
        newest, saved = self.fleet.newest(held), self.copies.saved_steps()
        furthest = max(saved[group.rank], -1 if held is None else held)
        if newest and reached[newest.rank] >= max(saved):
            winner, commit = newest.rank, self._go_on(newest)
        else:
            winner = saved.index(max(saved))
            commit = self._go_back(winner, saved[winner])
        if group.rank == winner:
            furthest = commit.step
        self.fleet.report_merge(winner, furthest if furthest >= 0 else None)
        before = mine.algorithm if mine else self.algorithm  # Under auto, it may be another kind.
        if (redone := max(reached) - commit.step) > 0 and not before.replicated:
            since = f"the checkpoint of step {commit.step}" if commit.step else "the start"
            steps = f"{redone} steps are" if redone > 1 else "1 step is"
            text = f"Part of the state is lost. Going back to {since}, so {steps} redone."
            log.warning(text)
            telemetry.event(text)
        return commit

    def _step_in_memory(self) -> int | None:
        """The step in this rank's memory, unless another side on its disk has cut its journals."""
        written = self.copies.journal_steps()[self.algorithm.group.rank]
        if not (self.mine and self.mine.holds_all):
            return None
        commit, start = self.mine.committed, self.resume.manifest.step if self.resume else 0
        return commit.step if max(written, start) >= commit.step - len(commit.last) else None

    def _go_on(self, newest: Newest) -> Commit:
        algorithm, mine, root = self.algorithm, self.mine, newest.rank
        is_root = algorithm.group.rank == root
        commit = mine.committed if mine and is_root else None
        facts = commit and [commit.step, commit.data_position, commit.last]
        step, position, last = algorithm.group.gather_json(facts)[root]
        entries = [JournalEntry(*entry) for entry in last]
        self._align(self.copies.writer_of[root], step, entries)
        if not algorithm.replicated:
            source = mine.algorithm.source(mine.committed.state) if mine and is_root else None
            state = algorithm.start(source, root)
        elif message := self.fleet.transfer_state(newest, self._state_as_message):
            state = State(**messages.read(message, lambda _, x: algorithm.xp.asarray(x), "A rank"))
        else:
            assert mine
            state = mine.committed.state
        return Commit(step, position, state, entries)

    def _state_as_message(self) -> Message:
        assert self.mine
        return messages.write(vars(self.mine.committed.state))

    def _go_back(self, root: int, saved: int) -> Commit:
        """Restore a checkpoint or the start. One rank reads and scatters a tensor at a time."""
        group, source, facts = self.algorithm.group, None, None
        if group.rank == root and (checkpoint := self._checkpoint(saved)):
            model = self.copies.recorder.settings.get("model")
            source = restore(checkpoint, self.workload, model, self.xp)
            facts = checkpoint.manifest.step, checkpoint.manifest.data_position
        elif group.rank == root:
            source, facts = Source(self.workload.initial(), {}, 0), (0, 0)
        step, position = group.gather_json(facts)[root]
        self._align(root, step, [])
        return Commit(step, position, self.algorithm.start(source, root))

    def _checkpoint(self, step: int) -> Checkpoint | None:
        if step < 0 or (self.resume and self.resume.manifest.step == step):
            return self.resume
        return find_checkpoint(self.copies.recorder.folder.checkpoint_path(step))

    def _align(self, writer: int, step: int, last: list[JournalEntry]) -> None:
        if self.algorithm.group.rank == writer:
            self.copies.recorder.end_journals_at(step, last)
        self.copies.align_journals(writer)
