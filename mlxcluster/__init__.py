"""Train language models on the computers you already own, MLX and torch in one job.

Importing this package loads neither framework. docs/api.md lists what is public.
"""

from mlxcluster.errors import ClusterError, PeerLost

__version__ = "0.1.0"
__all__ = ["ClusterError", "PeerLost", "__version__"]
