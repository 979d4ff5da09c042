"""Optimizers and learning-rate schedules, written once against the array protocol."""

from mlxcluster.optim.optimizers import (
    SGD,
    AdamW,
    Optimizer,
    State,
    clip_scale,
    global_norm,
    squared_norms,
)
from mlxcluster.optim.settings import OptimizerSettings, learning_rate, make_optimizer

__all__ = [
    "SGD",
    "AdamW",
    "Optimizer",
    "OptimizerSettings",
    "State",
    "clip_scale",
    "global_norm",
    "learning_rate",
    "make_optimizer",
    "squared_norms",
]
