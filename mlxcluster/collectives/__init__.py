"""Collectives over nests of arrays, whichever framework each rank's arrays belong to."""

from mlxcluster.collectives.group import Group

__all__ = ["Group"]
