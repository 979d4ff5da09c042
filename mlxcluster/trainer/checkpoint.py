"""A Trainer's checkpoint: a folder that is whole once it has its name.

model.safetensors        the weights, under the model's own names
optimizer.safetensors    the arrays of the optimizer's state
trainer.json             the rest of that state, where training stands, and its metrics
"""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxcluster import disk
from mlxcluster.arrays import Array, Host, arrays_of
from mlxcluster.arrays.files import load_tensors, save_tensors
from mlxcluster.errors import InputError
from mlxcluster.jobs.functions import values
from mlxcluster.paths import expanded
from mlxcluster.training.checkpoints import name_of, prune, saved_steps, write_atomically

log = logging.getLogger(__name__)

FORMAT = 1
MODEL, OPTIMIZER, MANIFEST = "model.safetensors", "optimizer.safetensors", "trainer.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    epoch: int  # Those that are done.
    batch: int  # Those of the next epoch that are done, where max_steps came in its middle.
    step: int
    seed: int
    metrics: dict[str, float]
    hparams: dict[str, Any]
    optimizer: Any

    def weights(self) -> dict[str, Host]:
        return load_tensors(self.path / MODEL)

    def optimizer_state(self) -> Any:
        return values.fill_in(self.optimizer, load_tensors(self.path / OPTIMIZER).__getitem__)


def save_weights(path: Path, weights: Mapping[str, Array]) -> None:
    save_tensors(path, {name: arrays_of(x).to_host(x) for name, x in weights.items()})


def save(
    run: Path, weights: Mapping[str, Array], state: Any, hparams: Mapping[str, Any], **where: Any
) -> Path:
    """It replaces the run's earlier ones. `where` has the rest of Checkpoint's fields."""
    arrays: dict[str, Host] = {}

    def keep(host: Host) -> str:
        arrays[name := str(len(arrays))] = host
        return name

    try:
        outline = values.outline(state, "The optimizer's state", keep)
    except values.Unsendable as error:
        log.warning(f"{str(error).partition(', which')[0]}, so a resume will start it anew.")
        outline = None
    plain = {name: x for name, x in hparams.items() if _is_json(x)}
    manifest = {"format": FORMAT, **where, "optimizer": outline}
    manifest["hparams"] = values.outline(plain, "", keep)

    def fill(draft: Path) -> None:
        save_weights(draft / MODEL, weights)
        save_tensors(draft / OPTIMIZER, arrays)
        disk.write_json(draft / MANIFEST, manifest, indent=1)

    run.mkdir(parents=True, exist_ok=True)
    path = run / name_of(where["step"])
    files = write_atomically(path, fill)
    for earlier in set(saved_steps(run).values()) - {path}:
        if (earlier / MANIFEST).is_file():
            prune(earlier, files)
    return path


def read(given: str | os.PathLike[str]) -> Checkpoint:
    """A checkpoint, a file of it, or the run folder that holds it."""
    path = expanded(given)
    saved = [step for step in saved_steps(path).values() if (step / MANIFEST).exists()]
    path = saved[-1] if saved else path.parent if path.is_file() else path
    try:
        stored = json.loads((path / MANIFEST).read_text("utf-8-sig"))
        if stored.pop("format") > FORMAT:
            raise InputError(f"{path} is from a newer mlxcluster. Upgrade this one.")
        stored["hparams"] = values.fill_in(stored["hparams"], str)
        fields = Checkpoint.__dataclass_fields__.keys() - {"path"}
        return Checkpoint(path, **{name: stored[name] for name in fields})
    except OSError:
        raise InputError(f"{given} is not a Trainer's checkpoint: it has no {MANIFEST}.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path / MANIFEST} is damaged. Restore the file.") from None


def _is_json(value: Any) -> bool:
    try:
        json.dumps(value)
        values.outline(value, "", str)
    except (TypeError, ValueError):
        return False
    return not values.is_array(value)
