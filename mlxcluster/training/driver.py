"""The driver of one rank's run: load the model, then for each group agree, recover and train."""

import contextlib
import logging
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mlxcluster import __version__
from mlxcluster.algorithms import Algorithm, Setup, make_algorithm
from mlxcluster.algorithms.layout import Layout, NoRoom, RingLayout
from mlxcluster.algorithms.nodes import measure, node_probe
from mlxcluster.arrays import DTYPES, Backend
from mlxcluster.cluster import telemetry
from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.cluster.launch import interrupts
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.placement import Placement
from mlxcluster.collectives import Group
from mlxcluster.errors import (
    ClusterError,
    InputError,
    Leaving,
    Mismatch,
    OutOfMemory,
    PeerLost,
    is_out_of_memory,
)
from mlxcluster.training.application import Plan, Workload
from mlxcluster.training.copies import Copies
from mlxcluster.training.loop import Loop, Track
from mlxcluster.training.recorder import CannotWrite, Display, Recorder
from mlxcluster.training.recovery import Recovery
from mlxcluster.training.run_folder import METRICS, RunFolder
from mlxcluster.training.settings import TrainSettings
from mlxcluster.training.start import FolderChooser
from mlxcluster.training.tracking import tracking

log = logging.getLogger(__name__)

ROOM_POLL_S = 0.5


class RankLog(Protocol):
    """This rank's log file, and the switch for its output to a terminal that ranks may share."""

    def write_to(self, path: Path) -> None: ...
    def speak(self, is_on: bool) -> None: ...


class Outcome(NamedTuple):
    group: Group  # The last one, still open.
    folder: RunFolder
    step: int
    total_steps: int
    has_result: bool  # Whether this rank reports where the last checkpoint is.
    parallel: str  # As auto settled it.


def train(
    settings: TrainSettings,
    make_plan: Callable[[str], Plan],
    xp: Backend,
    rank_env: RankEnv,
    group: Group,
    display: Display,
    rank_log: RankLog,
) -> Outcome:
    terms = {}
    if not rank_env.is_newcomer:
        # Not the launcher's id, which ranks that are started by hand share with their earlier runs.
        mine = {"run": secrets.token_hex(6), "began": time.time(), "day": time.strftime("%Y-%m-%d")}
        terms = group.gather_json(mine)[0] | {"dtype": _settle_dtype(settings, xp, group)}
    # A step does not depend on who computes it, and changes nothing but the run's own folders.
    placement = Placement(group.backend, xp.device)
    with Fleet(group, rank_env, settings, placement, terms, may_fork=True) as fleet:
        _phase(display, "reading the data")
        plan = make_plan(fleet.terms["day"])
        plan = replace(plan, settings=replace(plan.settings, dtype=fleet.terms["dtype"]))
        with contextlib.ExitStack() as held:
            return _Driver(plan, xp, rank_env, fleet, display, rank_log, held).run()


@dataclass
class _Driver:
    plan: Plan
    xp: Backend
    rank_env: RankEnv
    fleet: Fleet
    display: Display
    rank_log: RankLog
    held: contextlib.ExitStack

    def __post_init__(self) -> None:
        self._folders = FolderChooser(self.plan, self.rank_env, self.fleet.terms["run"])
        self._dtype = DTYPES[self.plan.settings.dtype]
        self._measured = measure(self.xp, self.plan.settings.allowed_bytes())
        self._workload: Workload | None = None
        self._recorder: Recorder | None = None
        self._loop: Loop | None = None
        self._track: Track | None = None

    def run(self) -> Outcome:
        try:
            self._take_part()
        except BaseException as error:
            interrupts.already_stopping()
            self._end_badly(error)
            raise
        finally:
            if self._loop:
                self._loop.algorithm.close()
        assert self._loop
        recorder = self._loop.copies.recorder
        has_result = self.fleet.group.rank == 0 or (
            self._folders.is_origin and self.rank_env.is_nearby
        )
        step, total_steps = self._loop.committed.step, self.plan.total_steps
        if step == total_steps or not (others := self.fleet.other_half):
            recorder.let_go()
        elif has_result:
            hosts = ", ".join(dict.fromkeys(node.host for node in others))
            log.warning(
                f"The other half ({hosts}) may be going on with this run. To end it too, run "
                "`mlxcluster stop` there."
            )
        parallel = self._loop.algorithm.settings.parallel
        return Outcome(self.fleet.group, recorder.folder, step, total_steps, has_result, parallel)

    def _take_part(self) -> None:
        try:
            if self.rank_env.is_newcomer:
                self._load_early()
            self.fleet.run_elastic(self._work, self._wait_alone)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemory.of(self.fleet.group.name(self.fleet.group.rank)) from error

    def _work(self, group: Group) -> None:
        self.rank_log.speak(self.rank_env.is_nearby or group.rank == 0)
        if self._loop:
            self._loop.algorithm.close()
        arrivals = group.gather_json([self.fleet.is_unproven, self._loop is None])
        has_newcomers, has_starting_ranks = map(any, zip(*arrivals, strict=True))
        has_begun = not all(is_starting for _, is_starting in arrivals)
        try:
            if has_starting_ranks:
                self._agree(group)
            layout = self._lay_out(group)
            if not (has_begun or self.plan.resume):
                layout.require_named_nodes()
            self._show(layout, group)
            self.fleet.amend_terms(is_split=layout.is_split)
            layout.require_room(group.rank)
            loop = self._recover(layout, group)
            if has_starting_ranks:
                loop.workload.check_fleet(loop.algorithm.weights(loop.committed.state), group)
        except NoRoom as lack:
            if not has_begun:
                raise
            return self._wait_for_room(lack)
        except (InputError, Mismatch):
            # All ranks detect a mismatch. If some have just joined, only those give up.
            if has_newcomers and not self.fleet.is_unproven:
                group.barrier()
            raise
        loop.run()

    def _agree(self, group: Group) -> None:
        plan, resume = self.plan, self.plan.resume
        group.agree({"mlxcluster's version": __version__, **plan.fingerprints})
        group.agree({"--parallel": plan.settings.strategy})
        group.agree({"the step to resume from": resume and resume.manifest.step})
        self._folders.settle(group)

    def _recover(self, layout: Layout, group: Group) -> Loop:
        plan, fleet, before, workload = self.plan, self.fleet, self._loop, self._built()
        _phase(self.display, "loading the model")
        self._load(layout, group)
        copies = self._elect(group)
        algorithm = algorithm_for(plan, workload, layout, self.xp, group)
        recovery = Recovery(fleet, self.xp, algorithm, copies, workload, plan.resume, before)
        self._loop = loop = Loop(
            plan=plan,
            workload=workload,
            algorithm=algorithm,
            committed=recovery.run(),
            fleet=fleet,
            copies=copies,
            display=self.display,
            track=self._tracker(copies.recorder) if group.rank == 0 else None,
            deadline=fleet.terms["began"] + plan.settings.max_seconds,
            resumes_everywhere=not self.rank_env.is_nearby,
        )
        fleet.mark_synced()

        folder, step = copies.recorder.folder, loop.committed.step
        if before is None:
            self.display.start(step, plan.total_steps)
        elif group.rank == 0 and before.algorithm.group.rank > 0:
            log.info(text := f"{group.name(0)} has taken over. The run folder is {folder.path}")
            telemetry.event(text)
        if before is None or before.committed.step != step:
            telemetry.plan(
                total_steps=plan.total_steps, folder=folder.path, history=folder.read(METRICS)
            )
        telemetry.update(step=step, is_fenced=False)
        return loop

    def _built(self) -> Workload:
        if not self._workload:
            _phase(self.display, "loading the model")
            self._workload = self.plan.build(self.xp, self._dtype)
        return self._workload

    def _lay_out(self, group: Group) -> Layout:
        return self.plan.layout(
            self._dtype, node_probe(group, self.xp, self._measured), self._built
        )

    def _load_early(self) -> None:
        """Load the model before joining, if it is likely to be whole here, so that nobody waits."""
        self._built()
        alone = Group()
        if not (self.fleet.terms.get("is_split") or self.plan.settings.splits_model):
            with contextlib.suppress(NoRoom):
                self._load(self._lay_out(alone), alone)

    def _load(self, layout: Layout, group: Group) -> None:
        """A model of segments is loaded by its algorithm instead."""
        if isinstance(layout, RingLayout):
            self._built().load(layout, group)

    def _show(self, layout: Layout, group: Group) -> None:
        plan, is_first = self.plan, self._loop is None
        for warning in layout.warnings():
            log.warning(warning)
        fleet = Counter(group.gather_json(f"{self.xp.name}:{self.xp.device}"))
        if not is_first:
            speaks = group.rank == 0 or self.rank_env.is_nearby
            if speaks and layout.is_split:
                log.info(text := f"The layers are reassigned. {'; '.join(layout.stages())}.")
                telemetry.event(text)
            return
        assert self._folders.folder
        ranks = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in fleet.items())
        summary = plan.overview(f"{ranks}, in {plan.settings.dtype}", self._folders.folder)
        self.display.summary(summary | layout.summary())
        if group.size > plan.examples_per_step and not (plan.joint or layout.settings.splits_model):
            log.warning(
                f"With {plan.examples_per_step} examples a step, some of the {group.size} ranks "
                f"have no work. Raise {plan.per_step_flag}."
            )
        if plan.resume and not self.rank_env.is_newcomer:
            log.info(f"Resuming from {plan.resume.path}.")

    def _wait_for_room(self, lack: NoRoom) -> None:
        """After a loss: save, and wait for a node to join. That starts `_work` again."""
        fleet, patience_s = self.fleet, self.plan.settings.rejoin_timeout
        if not self.rank_env.is_nearby:  # No node can join.
            raise ClusterError(f"The ranks that are left cannot go on. {lack}")
        self._wait_alone()
        log.warning(text := f"Waiting for a node to join. {lack}")
        telemetry.event(text)
        _phase(self.display, "waiting for a node")
        deadline = time.monotonic() + patience_s
        while not any(fleet.share(time.monotonic() > deadline)):
            if fleet.is_stopping:
                raise KeyboardInterrupt
            fleet.admit_newcomers()
            time.sleep(ROOM_POLL_S)
        raise ClusterError(f"No node has joined in {patience_s:g} s (--rejoin-timeout).")

    def _elect(self, group: Group) -> Copies:
        if self._folders.is_origin:
            self._open(group)
        group.barrier()  # The others read the folder only once it is claimed.
        if not self.rank_env.is_elastic:
            return Copies.of_the_leader(group, self._open(group))
        return Copies.elect(self.fleet, self._open(group), is_origin=self._folders.is_origin)

    def _open(self, group: Group) -> Recorder:
        if not self._recorder:
            self._recorder = self._folders.open(self.fleet.node, self.held)
            self.fleet.lease = self._recorder.lease
            self.rank_log.write_to(self._recorder.folder.log_file(group.rank))
        return self._recorder

    def _tracker(self, recorder: Recorder) -> Track | None:
        if not self._track:
            started = tracking(self.plan.settings, recorder.folder.path, recorder.settings)
            tracker = self.held.enter_context(started)
            self._track = tracker.metrics if tracker else None
        return self._track

    def _end_badly(self, error: BaseException) -> None:
        if not (loop := self._loop):
            return
        if isinstance(error, CannotWrite):
            if loop.copies.are_several:
                raise Leaving(f"{error} The other nodes go on.") from error
            return
        # A run that fails before its first step leaves nothing, so its command can be repeated.
        is_worth_it = loop.committed.step > 0 or isinstance(error, KeyboardInterrupt)
        if is_worth_it and (step := self._save_alone()) is not None:
            # A launcher's ranks all exit with it. A node that exits alone may be the last one.
            have_ended = not self.rank_env.is_nearby and not isinstance(error, PeerLost)
            settings = loop.algorithm.settings
            ranks = None if have_ended or settings.splits_model else 1
            command = loop.copies.recorder.folder.resume_command(ranks, parallel=settings.parallel)
            where = f"On {socket.gethostname()}: " if self.plan.settings.hostfile else ""
            log.info(f"{where}Step {step} is saved. To go on: {command}")
        if not self.fleet.others_may_go_on(error):
            loop.copies.recorder.let_go()

    def _wait_alone(self) -> None:
        """Save while waiting for peers. No resume is offered, as this rank holds the folder."""
        if (step := self._save_alone()) is not None:
            log.info(f"Step {step} is saved.")

    def _save_alone(self) -> int | None:
        if not (loop := self._loop):
            return None
        if loop.copies.stand_in_for(self.fleet.blamed):
            self.rank_log.speak(True)
        if (lease := self.fleet.lease()) and not self.fleet.succeeds(lease):
            telemetry.update(is_fenced=True)
        return loop.save_alone()


def algorithm_for(
    plan: Plan, workload: Workload, layout: Layout, xp: Backend, group: Group
) -> Algorithm:
    setup = Setup(
        layout=layout,
        objective=workload.objective,
        tensors=workload.tensors,
        xp=xp,
        examples=plan.examples_per_step,
        dtype=DTYPES[plan.settings.dtype],
        updates_per_step=plan.updates_per_step,
        joint=plan.joint,
        owners=workload.owners,
    )
    return make_algorithm(setup, group)


def _phase(display: Display, what: str) -> None:
    display.phase(what)
    telemetry.update(status=what)


def _settle_dtype(settings: TrainSettings, xp: Backend, group: Group) -> Any:
    slow = [rank for rank, fast in enumerate(group.gather_json(xp.fast_bfloat16())) if not fast]
    if settings.dtype == "bf16" and slow:
        log.warning(f"bf16 may be much slower than --dtype fp32 on {group.name(slow[0])}.")
    if settings.dtype == "auto":
        if 0 < len(slow) < group.size:
            log.info(f"All use fp32, as bf16 is slow on {group.name(slow[0])}. See --dtype.")
        return "fp32" if slow else "bf16"
    return settings.dtype
