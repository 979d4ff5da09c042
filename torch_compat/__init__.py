"""A torch-style API for mlxcluster. All of it also works in a single process."""

from mlxcluster.trainer.trainer import Trainer
from torch_compat.distributed import (
    DistributedSampler,
    all_reduce,
    barrier,
    destroy_process_group,
    get_rank,
    get_world_size,
    init_process_group,
)
from torch_compat.elastic import ElasticTrainer
from torch_compat.fsdp import FSDPConfig, FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch_compat.module import Module
from torch_compat.spawn import launch
from torch_compat.wrapper import DistributedWrapper

__all__ = [
    "DistributedSampler",
    "DistributedWrapper",
    "ElasticTrainer",
    "FSDPConfig",
    "FullyShardedDataParallel",
    "MixedPrecision",
    "Module",
    "ShardingStrategy",
    "Trainer",
    "all_reduce",
    "barrier",
    "destroy_process_group",
    "get_rank",
    "get_world_size",
    "init_process_group",
    "launch",
]
