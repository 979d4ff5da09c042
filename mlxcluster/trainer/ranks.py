"""Running the caller's script again, once for each rank, here or on the queue's workers."""

import atexit
import contextlib
import functools
import json
import logging
import os
import posixpath
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Host
from mlxcluster.arrays.files import load_tensors
from mlxcluster.cluster.launch.supervisor import (
    run_local,
    start_rank,
)
from mlxcluster.cluster.program import script_timeouts
from mlxcluster.errors import Misuse
from mlxcluster.jobs.functions import values
from mlxcluster.jobs.functions.source import is_installed
from mlxcluster.jobs.spec import CallSettings
from mlxcluster.paths import spelling
from mlxcluster.trainer import checkpoint
from mlxcluster.trainer.checkpoint import Checkpoint
from mlxcluster.trainer.learner import Learner
from mlxcluster.training.checkpoints import saved_steps

log = logging.getLogger(__name__)

# The handover's folder and the run's, as JSON. On a worker they are relative to PWD.
VARIABLE = "MLXCLUSTER_FIT"

# This process's fits that left a checkpoint, by their number.
finished: dict[int, Checkpoint] = {}
# As they were before the script could change them.
_ARGUMENTS, _WORKING_FOLDER = sys.argv[1:], Path.cwd()


@dataclass(frozen=True)
class Handover:
    """The caller's weights, data and checkpoints, which a rerun might not reproduce."""

    folder: Path
    run: Path
    number: int
    seed: int

    @staticmethod
    def write(
        folder: Path, number: int, learner: Learner, data: Any, seed: int, resume: Checkpoint | None
    ) -> None:
        (folder / "fit.json").write_text(json.dumps({"number": number, "seed": seed}), "utf-8")
        checkpoint.save_weights(folder / checkpoint.MODEL, learner.weights())
        (folder / "data").write_bytes(values.encode([learner.pin(x) for x in data], "The data"))
        for name, saved in [*finished.items(), ("resume", resume)]:
            if saved and saved.path.is_dir():
                shutil.copytree(saved.path, folder / str(name))

    @staticmethod
    @functools.cache
    def received() -> "Handover | None":
        """The handover, in a rank that a Trainer started. Its own children do not inherit it."""
        if not (text := os.environ.pop(VARIABLE, None)):
            return None
        folder, run = (Path(os.environ.get("PWD", ""), path) for path in json.loads(text))
        return Handover(folder, run, **json.loads((folder / "fit.json").read_bytes()))

    def weights(self) -> dict[str, Host]:
        return load_tensors(self.folder / checkpoint.MODEL)

    def pinned(self) -> list[Any]:
        return values.decode((self.folder / "data").read_bytes())

    def resume(self) -> Checkpoint | None:
        return self.earlier("resume")

    def earlier(self, name: object) -> Checkpoint | None:
        return checkpoint.read(path) if (path := self.folder / str(name)).is_dir() else None


def calling_script() -> Path:
    main = sys.modules["__main__"]
    path = Path(_WORKING_FOLDER, getattr(main, "__file__", None) or "")
    if path.suffix != ".py" or not path.is_file() or main.__package__ or is_installed(path):
        raise Misuse(
            "For several processes or a cluster, the Trainer runs your script again on each rank, "
            "so start it as `python FILE.py`. In a notebook, use devices=1, or call fit inside an "
            "@mlxcluster.remote function."
        )
    return path


def scratch_folder() -> Path:
    """It lasts as long as this process, since a later fit's ranks may need what it holds."""
    folder = tempfile.mkdtemp(prefix="mlxcluster-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def run(script: Path, handover: Path, out: Path, learner: Learner, devices: int) -> None:
    """Rank 0's run folder ends up as `out`, even if the fit fails part of the way."""
    sys.stdout.flush()
    (_on_the_queue if learner.settings.uses_the_queue else _here)(
        script, handover, out, learner, devices
    )
    if not saved_steps(out):
        raise Misuse(
            f"{script.name} ended on the ranks without coming to this fit. It must take the same "
            "way each time that it is run."
        )


def _here(script: Path, handover: Path, out: Path, learner: Learner, devices: int) -> None:
    variables = {VARIABLE: json.dumps([str(handover), str(out)])}
    words = ["run", str(script), "--", *_ARGUMENTS]
    start = functools.partial(start_rank, words, variables=variables, cwd=_WORKING_FOLDER)
    run_local([learner.backend] * devices, start, script_timeouts())


def _on_the_queue(script: Path, handover: Path, out: Path, learner: Learner, devices: int) -> None:
    from mlxcluster.jobs import attach, files  # Or every torch process would import these.
    from mlxcluster.jobs.client import Client

    settings = learner.settings
    bundle = files.pack(None, settings.inputs, log.warning)
    bundle.add_script(str(script), script, leaving=[f"/{files.OUTPUTS}/"])
    for line in bundle.left_out():
        log.warning(line)
    for file in (x for x in handover.rglob("*") if x.is_file()):
        bundle.files[f"fit/{file.relative_to(handover).as_posix()}"] = file
    here = bundle.working_folder
    there, given = (posixpath.relpath(x, here) for x in (bundle.copies[spelling(script)], "fit"))
    variables = {
        VARIABLE: json.dumps([given, files.OUTPUTS]),
        "MLXCLUSTER_BACKEND": learner.backend,
    }
    accelerator: Any = settings.accelerator.replace("auto", "any")
    job_spec = CallSettings(accelerator=accelerator, env=settings.env).spec(
        f"{type(learner.model).__name__} in {script.name}",
        [learner.backend],
        command=["mlxcluster", "run", f"./{there}", "--", *_ARGUMENTS],
        nodes=settings.num_nodes,
        processes=devices,
        folder=here,
        variables=variables,
    )
    with contextlib.closing(Client("cluster")) as client:
        job = client.submit(job_spec, bundle)
        end, _ = attach.attend(client, job, settings.num_nodes, out, log.warning)
    attach.raise_unless_succeeded(end)
