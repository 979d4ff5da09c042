"""`--max-memory`: a rank's limit, and the check that both a run and a dry run make against it."""

import os

import psutil

from mlxcluster import units
from mlxcluster.arrays import Backend
from mlxcluster.errors import InputError
from mlxcluster.lm.backend import side_of
from mlxcluster.lm.footprint import BYTES_PER_TRAINABLE
from mlxcluster.models.segments import SegmentedModel

MAX_MEMORY = "MLXCLUSTER_MAX_MEMORY"


def machine_limit_bytes() -> float:
    return units.parse_limit(os.environ.get(MAX_MEMORY, "").strip() or None, MAX_MEMORY)


def least_bytes(model: SegmentedModel, dtype: str, xp: Backend | None) -> float:
    """What a rank will hold before any batch, estimated before the weights are loaded.

    `xp` is its backend, if it is on this machine. On a CPU the process itself counts too.
    """
    process = 0
    if xp and xp.device == "cpu":
        side_of(xp, "stage")  # The libraries that a run imports take hundreds of megabytes.
        process = psutil.Process().memory_info().rss
    weights = sum(tensor.size for tensor in model.tensors.values())
    trainable = sum(model.tensors[name].size for name in model.names("trainable"))
    return process + (4 if dtype == "float32" else 2) * weights + BYTES_PER_TRAINABLE * trainable


def over_the_limit(who: str, held_bytes: float) -> InputError:
    return InputError(
        f"--max-memory is less than the {units.size(held_bytes)} that the model and its optimizer "
        f"take on {who}. Raise it, or {MAX_MEMORY} if that is set there."
    )
