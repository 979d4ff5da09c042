"""Train on the computers you already own, MLX and torch in one job.

Importing this package loads neither framework. docs/api.md lists what is public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mlxcluster.errors import ClusterError, Mismatch, PeerLost

if TYPE_CHECKING:
    from mlxcluster.algorithms.own_loop import DiLoCo
    from mlxcluster.cli.api import train
    from mlxcluster.cluster.program import init, report
    from mlxcluster.cluster.survival.elastic import elastic
    from mlxcluster.collectives import Group, Handle, Sampler
    from mlxcluster.training.own_model import fit

__version__ = "0.1.0"
__all__ = [
    "ClusterError",
    "DiLoCo",
    "Group",
    "Handle",
    "Mismatch",
    "PeerLost",
    "Sampler",
    "__version__",
    "elastic",
    "fit",
    "init",
    "report",
    "train",
]
_HOMES = {
    "DiLoCo": "algorithms.own_loop",
    "elastic": "cluster.survival.elastic",
    "fit": "training.own_model",
    "init": "cluster.program",
    "report": "cluster.program",
    "train": "cli.api",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mlxcluster' has no attribute {name!r}")
    home = _HOMES.get(name, "collectives")
    return getattr(importlib.import_module(f"mlxcluster.{home}"), name)
