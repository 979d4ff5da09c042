"""Ways to spread training over ranks, one to a file, written against the array protocol.

`algorithm.py` has what they share, and `dp.py` is the one to read first.
"""

import zlib

from mlxcluster.algorithms import fsdp
from mlxcluster.algorithms.algorithm import Algorithm, Setup, Source
from mlxcluster.algorithms.diloco import DiLoCo
from mlxcluster.algorithms.dp import DataParallel
from mlxcluster.algorithms.edp import AsyncParameterServer
from mlxcluster.algorithms.ep import ExpertParallel
from mlxcluster.algorithms.mp import ModelParallel
from mlxcluster.algorithms.pipeline import Pipeline
from mlxcluster.algorithms.segment_runner import SegmentRunner
from mlxcluster.algorithms.stages import Stages
from mlxcluster.algorithms.syncps import ParameterServer
from mlxcluster.collectives import Group

__all__ = ["Algorithm", "Setup", "Source", "make_algorithm"]


def make_algorithm(setup: Setup, group: Group) -> Algorithm:
    kinds: dict[str, type[Algorithm]] = {
        "auto": DataParallel,  # Where no layout has been made.
        "dp": DataParallel,
        "fsdp": fsdp.ZERO_STAGES[setup.settings.fsdp_stage],
        "syncps": ParameterServer,
        "edp": AsyncParameterServer,
        "diloco": DiLoCo,
        "mp": ModelParallel,
        "pipeline": Pipeline,
        "ep": ExpertParallel,
    }
    _require_one_model(setup, group)
    if isinstance(setup.objective, SegmentRunner):
        setup.objective.agree_on_frozen(group)
    if setup.layout and setup.layout.is_split:
        return Stages(setup, group)
    return kinds[setup.settings.parallel](setup, group)


def _require_one_model(setup: Setup, group: Group) -> None:
    mine = {name: f"{t.role}, {list(t.shape)}" for name, t in sorted(setup.tensors.items())}
    if len(set(group.gather_json(zlib.crc32(str(mine).encode())))) > 1:
        names = sorted(set().union(*group.gather_json(list(mine))))
        group.agree({f"the tensor {name}": mine.get(name, "none") for name in names})
