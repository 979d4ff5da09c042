"""Whether a run can start, and the folder in which each of its ranks would write."""

import contextlib
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlxcluster import paths
from mlxcluster.cluster.launch.job_folder import ORIGIN, RUN
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.collectives import Group
from mlxcluster.disk import numbered_names
from mlxcluster.errors import InputError
from mlxcluster.lm import fingerprint
from mlxcluster.settings import read_yaml
from mlxcluster.training.application import Plan
from mlxcluster.training.base_model import local_base, name_base
from mlxcluster.training.lease import WriterLease
from mlxcluster.training.recorder import Recorder
from mlxcluster.training.run_folder import CONFIG, RunFolder

log = logging.getLogger(__name__)


def check_start(plan: Plan) -> RunFolder:
    """The folder that this run would write to, if it can start. Nothing is written."""
    settings, resume = plan.settings, plan.resume
    if settings.out:
        folder = RunFolder(paths.expanded(settings.out))
    else:
        folder = RunFolder.unused(plan.model_name, settings.algo)
    folder.check_free(resume, keep_best=settings.keep_best)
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
    then, now = saved.fingerprints["the model"], plan.fingerprints["the model"]
    if not fingerprint.matches(then, now):
        raise InputError(
            f"{plan.model_name} (weights {now}) is not the model that {resume.path} was trained "
            f"from (weights {then}). Pass that one as --model."
        )
    if saved.fingerprints["the data"] != plan.fingerprints["the data"]:
        is_same_source = saved.settings.get("data") == settings.to_dict().get("data")
        if settings.keep_best and not saved.settings.get("keep_best") and is_same_source:
            raise InputError(
                "--keep-best would choose by rows that this run may have trained on. Go on without "
                f"it, or start a new run from --model {resume.path} with a validation split."
            )
        log.warning("The examples differ from those that the run has trained on so far.")
    return folder


class FolderChooser:
    """Chooses this rank's run folder: the user's, one at the same path, or a joining node's own."""

    def __init__(self, plan: Plan, rank_env: RankEnv, run: str) -> None:
        self._plan, self._rank_env, self._run = plan, rank_env, run
        self._jobs = (
            Path(rank_env.spec.job_folder) if rank_env.spec and rank_env.spec.job_folder else None
        )
        self.folder: RunFolder | None = None
        self.is_origin = False

    def settle(self, group: Group) -> RunFolder:
        """Choose the folder, without writing. A newcomer's old one may have been resumed since."""
        if not self.folder and self._jobs and paths.works_on_copies():
            origin = self._jobs / ORIGIN
            path = Path(origin.read_text(encoding="utf-8")) if origin.exists() else None
            self.is_origin = bool(path and self._is_ours(path))  # It started the run, and rejoins.
            self.folder = RunFolder(path if path and self.is_origin else self._jobs / RUN)
        if not self.folder and group.rank == 0:
            self.folder, self.is_origin = check_start(self._plan), True
        leaders = group.gather_json(self.folder and str(self.folder.path))[0]
        self.folder = self.folder or RunFolder(Path(leaders))
        return self.folder

    def open(self, node: str, held: contextlib.ExitStack) -> Recorder:
        """Claim the folder and return its recorder. The leader does so first."""
        assert self.folder
        plan, folder, stored, saved_step = self._plan, self.folder, self._stored_settings(), None
        own_lease = WriterLease(self._run, node) if self._rank_env.is_elastic else None
        if paths.works_on_copies():  # The command is the first node's, whose backend may differ.
            stored |= asdict(plan.settings.placement(self._rank_env.entry))
            self._relink_model(stored.get("model"))
        if self.is_origin and self._rank_env.is_newcomer:  # Its plan has the paths of copies.
            stored |= type(plan.settings).check(read_yaml(folder.path / CONFIG))
        elif self.is_origin:
            # Even a lone rank replaces an old lease, to fence a frozen writer that may yet wake.
            needs_lease = own_lease or WriterLease.of(folder.path)
            lease = WriterLease(self._run, node) if needs_lease else None
            held.enter_context(folder.claim(stored, plan.resume, lease))
            if self._jobs:
                (self._jobs / ORIGIN).write_text(str(folder.path.absolute()), encoding="utf-8")
            if plan.resume and folder.holds(plan.resume):
                saved_step = plan.resume.manifest.step
        elif own_lease:
            folder = self._ours_or_free(folder)
        base = local_base(model) if own_lease and (model := stored.get("model")) else None
        return Recorder(folder, stored, dict(plan.fingerprints), own_lease, held, saved_step, base)

    def _ours_or_free(self, folder: RunFolder) -> RunFolder:
        """This folder, or a new name if it holds another run here, such as a resume of this one."""
        plan, names = self._plan, numbered_names(f"{folder.path}-{self._run}")
        while not self._is_ours(folder.path):
            with contextlib.suppress(InputError):
                folder.check_free(plan.resume, keep_best=plan.settings.keep_best)
                break
            folder = RunFolder(Path(next(names)))
        return folder

    def _relink_model(self, model: str | None) -> None:
        """Point a received adapter at this node's copy of its base, for a later resume."""
        if model and self._jobs and Path(model).is_relative_to(self._jobs.resolve()):
            name_base(Path(model), local_base(model, as_sent=True))

    def _is_ours(self, path: Path) -> bool:
        return (lease := WriterLease.of(path)) is not None and lease.run == self._run

    def _stored_settings(self) -> dict[str, Any]:
        """The settings that repeat the run.

        Left out are `out`, so that the folder can be moved, what belongs to one node, and
        --no-encrypt, so that a repeat on another network is not unencrypted by oversight.
        """
        settings = self._plan.settings
        left_out = ["out", "code", "lead"] + ([] if settings.encrypt else ["encrypt"])
        return {k: v for k, v in settings.to_dict().items() if k not in left_out}
