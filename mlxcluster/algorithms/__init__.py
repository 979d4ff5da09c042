"""Ways to spread training over ranks, one to a file, written against the array protocol.

`algorithm.py` has what they share, and `dp.py` is the one to read first.
"""

from mlxcluster.algorithms import fsdp
from mlxcluster.algorithms.algorithm import Algorithm, Setup, Source
from mlxcluster.algorithms.diloco import DiLoCo
from mlxcluster.algorithms.dp import DataParallel
from mlxcluster.algorithms.edp import AsyncParameterServer
from mlxcluster.algorithms.ep import ExpertParallel
from mlxcluster.algorithms.mp import ModelParallel
from mlxcluster.algorithms.pipeline import Pipeline
from mlxcluster.algorithms.syncps import ParameterServer
from mlxcluster.collectives import Group

__all__ = ["Algorithm", "Setup", "Source", "make_algorithm"]


def make_algorithm(setup: Setup, group: Group) -> Algorithm:
    kinds: dict[str, type[Algorithm]] = {
        "dp": DataParallel,
        "fsdp": fsdp.STAGES[setup.settings.fsdp_stage],
        "syncps": ParameterServer,
        "edp": AsyncParameterServer,
        "diloco": DiLoCo,
        "mp": ModelParallel,
        "pipeline": Pipeline,
        "ep": ExpertParallel,
    }
    return kinds[setup.settings.parallel](setup, group)
