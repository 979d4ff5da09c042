"""One rank's way from a plan to a finished run: agree, load, start from one state, loop."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxcluster import __version__
from mlxcluster.algorithms import Algorithm, Setup, Source, make_algorithm
from mlxcluster.arrays import DTYPES, Backend
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError
from mlxcluster.training.application import Plan
from mlxcluster.training.checkpoints import Checkpoint
from mlxcluster.training.course import Course, course_of
from mlxcluster.training.loop import Loop
from mlxcluster.training.recorder import Commit, Display, Recorder, restore
from mlxcluster.training.run_folder import RunFolder

log = logging.getLogger(__name__)


def train(
    plan: Plan,
    xp: Backend,
    group: Group,
    display: Display,
    log_to: Callable[[Path], None],
) -> RunFolder:
    group.agree({"mlxcluster's version": __version__, **plan.fingerprints})
    plan = replace(plan, settings=replace(plan.settings, dtype=_settle_dtype(plan, xp, group)))
    settings, resume, is_leader = plan.settings, plan.resume, group.rank == 0
    group.agree({"the step to resume from": resume and resume.manifest.step})
    folder = RunFolder(Path(group.gather_json(is_leader and str(check_start(plan).path))[0]))
    fleet = Counter(group.gather_json(f"{xp.name}:{xp.device}"))
    ranks = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in fleet.items())
    display.summary(plan.overview(f"{ranks}, in {settings.dtype}", folder))
    if group.size > plan.examples_per_step:
        log.warning(
            f"With {plan.examples_per_step} examples a step, some of the {group.size} ranks have "
            f"no work. Raise {plan.per_step_flag}."
        )

    display.phase("loading the model")
    dtype = DTYPES[settings.dtype]
    course = course_of(plan.build(xp, dtype, group), xp, dtype, settings.seed)
    with contextlib.ExitStack() as stack:
        algorithm = stack.enter_context(contextlib.closing(algorithm_for(plan, course, xp, group)))
        start, recorder = _first_commit(algorithm, course, resume), None
        if is_leader:
            stored = _stored_settings(plan)
            stack.enter_context(folder.claim(stored, resume))
            saved_step = start.step if resume and folder.holds(resume) else None
            recorder = Recorder(folder, display, course, stored, {**plan.fingerprints}, saved_step)
        group.barrier()
        log_to(folder.log_file(group.rank))
        loop = Loop(plan, course, algorithm, start, recorder)
        display.start(start.step, plan.total_steps)
        del start  # The first state of a large model is too big to keep alive.
        loop.run()
    return folder


def algorithm_for(plan: Plan, course: Course, xp: Backend, group: Group) -> Algorithm:
    setup = Setup(
        settings=plan.settings,
        objective=course.objective,
        tensors=course.tensors,
        xp=xp,
        examples=plan.examples_per_step,
        dtype=DTYPES[plan.settings.dtype],
        updates_per_step=plan.updates_per_step,
    )
    return make_algorithm(setup, group)


def _first_commit(algorithm: Algorithm, course: Course, resume: Checkpoint | None) -> Commit:
    """Only the leader reads it, and deals it out a tensor at a time."""
    source, is_leader = Source(course.initial(), {}, 0), algorithm.group.rank == 0
    if resume is None:
        return Commit(0, 0, algorithm.start(source if is_leader else None))
    del source
    log.info(f"Resuming from {resume.path}.")
    state = algorithm.start(restore(resume, course) if is_leader else None)
    return Commit(resume.manifest.step, resume.manifest.data_position, state)


def check_start(plan: Plan) -> RunFolder:
    """The folder that this run would write to, if it can start. Nothing is written."""
    settings, resume = plan.settings, plan.resume
    if settings.out:
        folder = RunFolder(Path(settings.out).expanduser())
    else:
        folder = RunFolder.unused(plan.model_name, settings.algo)
    folder.check_free(resume)
    if plan.updates_per_step > 1 and settings.is_asynchronous:
        raise InputError(
            "An asynchronous run makes one update of each batch. Pass --updates-per-batch 1, or "
            "--parallel dp with no --staleness-bound."
        )
    if resume is None:
        return folder
    saved = resume.manifest
    if saved.step > plan.total_steps:
        raise InputError(
            f"{resume.path} is at step {saved.step}, and --steps is the run's total. "
            f"Pass more than {saved.step}."
        )
    if saved.step == plan.total_steps:
        log.info(f"The run has done its {saved.step} steps. To train on, pass a higher --steps.")
    if (then := saved.fingerprints["the model"]) != (now := plan.fingerprints["the model"]):
        raise InputError(
            f"{plan.model_name} (weights {now}) is not the model that {resume.path} was trained "
            f"from (weights {then}). Pass that one as --model."
        )
    if saved.fingerprints["the data"] != plan.fingerprints["the data"]:
        log.warning("The examples differ from those that the run has trained on so far.")
    return folder


def _settle_dtype(plan: Plan, xp: Backend, group: Group) -> Any:
    slow = [rank for rank, fast in enumerate(group.gather_json(xp.fast_bfloat16())) if not fast]
    if plan.settings.dtype == "bf16" and slow:
        log.warning(f"bf16 may be much slower than --dtype fp32 on {group.name(slow[0])}.")
    if plan.settings.dtype == "auto":
        return "fp32" if slow else "bf16"
    return plan.settings.dtype


def _stored_settings(plan: Plan) -> dict[str, Any]:
    """Enough to repeat the run. Without `out`, so that the folder can be moved, the pairing
    code, or `encrypt`, so that a resume on another network is not open by oversight."""
    return {k: v for k, v in plan.settings.to_dict().items() if k not in ("out", "encrypt", "code")}
