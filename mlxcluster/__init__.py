"""Train on the computers you already own, MLX and torch in one job.

Importing this package loads neither framework. docs/api.md lists what is public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mlxcluster.errors import ClusterError, Mismatch, PeerLost

if TYPE_CHECKING:
    from mlxcluster.cluster.program import init, report
    from mlxcluster.cluster.survival.elastic import elastic
    from mlxcluster.collectives import Group, Handle, Sampler

__version__ = "0.1.0"
__all__ = [
    "ClusterError",
    "Group",
    "Handle",
    "Mismatch",
    "PeerLost",
    "Sampler",
    "__version__",
    "elastic",
    "init",
    "report",
]
_HOMES = {
    "elastic": "cluster.survival.elastic",
    "init": "cluster.program",
    "report": "cluster.program",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mlxcluster' has no attribute {name!r}")
    home = _HOMES.get(name, "collectives")
    return getattr(importlib.import_module(f"mlxcluster.{home}"), name)
