"""Train on the computers you already own, MLX and torch in one job.

Importing this package loads neither framework. docs/api.md lists what is public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mlxcluster.errors import ClusterError, Mismatch, PeerLost, RemoteError

if TYPE_CHECKING:
    from mlxcluster.algorithms.own_loop import DiLoCo
    from mlxcluster.cli.api import train
    from mlxcluster.cluster.elastic.loop import elastic
    from mlxcluster.cluster.program import init, report
    from mlxcluster.collectives import Group, Handle, Sampler
    from mlxcluster.jobs.client import connect
    from mlxcluster.jobs.functions.remote import remote
    from mlxcluster.trainer.mlx_module import Module as Module
    from mlxcluster.trainer.trainer import Trainer
    from mlxcluster.training.own_model import fit

__version__ = "0.1.0"
__all__ = [
    "ClusterError",
    "DiLoCo",
    "Group",
    "Handle",
    "Mismatch",
    "PeerLost",
    "RemoteError",
    "Sampler",
    "Trainer",
    "__version__",
    "connect",
    "elastic",
    "fit",
    "init",
    "remote",
    "report",
    "train",
]
_MODULES = {
    "DiLoCo": "algorithms.own_loop",
    "Module": "trainer.mlx_module",  # Not in __all__, since it needs MLX.
    "Trainer": "trainer.trainer",
    "connect": "jobs.client",
    "elastic": "cluster.elastic.loop",
    "fit": "training.own_model",
    "init": "cluster.program",
    "remote": "jobs.functions.remote",
    "report": "cluster.program",
    "train": "cli.api",
}


def __getattr__(name: str) -> Any:
    if name not in (*__all__, *_MODULES):
        raise AttributeError(f"module 'mlxcluster' has no attribute {name!r}")
    module = _MODULES.get(name, "collectives")
    return getattr(importlib.import_module(f"mlxcluster.{module}"), name)
