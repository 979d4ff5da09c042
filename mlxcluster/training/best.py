"""`--keep-best`: the link `best` names the best checkpoint, and keeps it from being pruned."""

import math

from mlxcluster.training.application import Record
from mlxcluster.training.checkpoints import BEST, link, name_of, saved_steps
from mlxcluster.training.run_folder import METRICS, RunFolder

# The first of these metrics that a validation has is the one compared.
_SIGNS = {"val_reward": 1, "val_accuracy": 1, "val_loss": -1, "val_kl": -1}


def is_beaten(folder: RunFolder, metrics: Record) -> bool:
    """Whether these metrics beat the best in the folder, also across a resume. A tie does not."""
    step = marked_step(folder)
    return _merit(metrics) > (-math.inf if step is None else merit_at(folder, step))


def marked_step(folder: RunFolder) -> int | None:
    kept = (folder.path / BEST).resolve()
    return next((step for step, x in saved_steps(folder.path).items() if x.resolve() == kept), None)


def merit_at(folder: RunFolder, step: int) -> float:
    return max((_merit(x) for x in folder.read(METRICS) if x["step"] == step), default=-math.inf)


def mark(folder: RunFolder, step: int) -> None:
    link(BEST, folder.path / name_of(step))


def _merit(line: Record) -> float:
    found = (sign * line[name] for name, sign in _SIGNS.items() if line.get(name) is not None)
    return next(found, -math.inf)
