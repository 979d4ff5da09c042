"""The optimizer and learning-rate schedule that a run asks for."""

import math
from dataclasses import dataclass
from typing import Literal

from mlxcluster.arrays import Arrays
from mlxcluster.optim.optimizers import SGD, AdamW, OnFlatBuffers, Optimizer
from mlxcluster.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """Optimizer."""

    optimizer: Literal["adamw", "sgd"] = setting("adamw", "The update rule.")
    lr: float | None = setting(
        None, "Peak learning rate. By default 5e-4 with LoRA and 1e-5 for all weights.", at_least=0
    )
    lr_schedule: Literal["constant", "cosine"] = setting(
        "constant", "After the warm-up, hold the rate or let it decay to 0 at the run's end."
    )
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", at_least=0)
    weight_decay: float = setting(0.0, "Weight decay on every trainable tensor.", at_least=0)
    momentum: float = setting(0.0, "Momentum, for sgd.", at_least=0, at_most=1)
    adam_eps: float = setting(1e-8, "The epsilon in adamw's denominator.", above=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0 for never.", at_least=0)


def make_optimizer(settings: OptimizerSettings, xp: Arrays) -> Optimizer:
    optimizer: Optimizer = AdamW(xp, settings.weight_decay, eps=settings.adam_eps)
    if settings.optimizer == "sgd":
        optimizer = SGD(xp, settings.momentum, settings.weight_decay)
    return optimizer if xp.as_cpu else OnFlatBuffers(xp, optimizer)


def learning_rate(settings: OptimizerSettings, step: int, total_steps: int) -> float:
    """The rate at `step`, counted from 1. It is above 0 at both the first and the last step."""
    peak, warmup = settings.lr or 0.0, settings.warmup_steps
    if step <= warmup:
        return peak * step / warmup
    if settings.lr_schedule == "constant":
        return peak
    return peak * (1 + math.cos(math.pi * (step - 1 - warmup) / (total_steps - warmup))) / 2
