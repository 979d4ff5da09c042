"""`--keep-best`: the link `best` names the checkpoint that validated best, and spares it."""

import math

from mlxcluster.training.application import Record
from mlxcluster.training.checkpoints import BEST, link, name_of
from mlxcluster.training.run_folder import METRICS, RunFolder

# The first of these that a validation has decides.
_SIGNS = {"val_reward": 1, "val_accuracy": 1, "val_loss": -1}


def is_beaten(folder: RunFolder, metrics: Record) -> bool:
    """The folder is asked, so that this holds across a resume. A tie goes to the earlier."""
    kept = (folder.path / BEST).resolve()
    lines = [x for x in folder.read(METRICS) if kept.exists() and name_of(x["step"]) == kept.name]
    return _merit(metrics) > max(map(_merit, lines), default=-math.inf)


def mark(folder: RunFolder, step: int) -> None:
    link(BEST, folder.path / name_of(step))


def _merit(line: Record) -> float:
    found = (sign * line[name] for name, sign in _SIGNS.items() if line.get(name) is not None)
    return next(found, -math.inf)
