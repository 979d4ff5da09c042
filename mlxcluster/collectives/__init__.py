"""Collectives over pytrees of arrays, whichever framework each rank's arrays belong to."""

from mlxcluster.collectives.group import Group
from mlxcluster.collectives.sampler import Sampler
from mlxcluster.collectives.worker import Handle

__all__ = ["Group", "Handle", "Sampler"]
