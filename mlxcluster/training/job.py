"""One rank's way from a plan to a finished run: agree, load, start from one state, loop."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxcluster import __version__
from mlxcluster.algorithms.dp import DataParallel
from mlxcluster.arrays import DTYPES, Backend
from mlxcluster.collectives import Group
from mlxcluster.errors import InputError
from mlxcluster.optim import make_optimizer
from mlxcluster.training.application import Plan
from mlxcluster.training.loop import Loop
from mlxcluster.training.recorder import Commit, Display, Recorder, restore
from mlxcluster.training.replicas import adopt_leader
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
    workload = plan.build(xp, DTYPES[settings.dtype], group)
    optimizer = make_optimizer(settings, xp)
    start = Commit(0, 0, optimizer.init(workload.initial_params()))
    if resume:
        start = restore(resume, workload, start.state, xp)
        log.info(f"Resuming from {resume.path}.")
    start = replace(start, state=adopt_leader(start.state, group))

    stored = _stored_settings(plan)
    with folder.claim(stored, resume) if is_leader else contextlib.nullcontext():
        group.barrier()
        log_to(folder.log_file(group.rank))
        saved_step = start.step if resume and folder.holds(resume) else None
        recorder = Recorder(
            folder, display, workload, xp, stored, dict(plan.fingerprints), saved_step
        )
        algorithm = DataParallel(workload, optimizer, group, xp, settings.max_grad_norm)
        loop = Loop(plan, workload, algorithm, group, xp, start, recorder if is_leader else None)
        display.start(start.step, plan.total_steps)
        del start  # The first state of a large model is too big to keep alive.
        loop.run()
    return folder


def check_start(plan: Plan) -> RunFolder:
    """The folder that this run would write to, if it can start. Nothing is written."""
    settings, resume = plan.settings, plan.resume
    if settings.out:
        folder = RunFolder(Path(settings.out).expanduser())
    else:
        folder = RunFolder.unused(plan.model_name, settings.algo)
    folder.check_free(resume)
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
        log.warning("The prompts differ from those that the run has trained on so far.")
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
