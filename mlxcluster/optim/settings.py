"""The optimizer and learning-rate schedule that a run asks for."""

import math
from dataclasses import dataclass
from typing import Literal

from mlxcluster.arrays import Arrays
from mlxcluster.errors import InputError
from mlxcluster.optim.optimizers import SGD, AdamW, OnFlatBuffers, Optimizer
from mlxcluster.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """Optimizer."""

    optimizer: Literal["adamw", "sgd"] = setting("adamw", "The update rule.")
    lr: float | None = setting(
        None, "Peak learning rate. By default 5e-4 with LoRA and 1e-5 for all weights.", at_least=0
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "After the warm-up, hold the rate or let it decay to 0 at the run's end."
    )
    warmup_steps: int = setting(
        0, "Steps over which the rate rises to its peak.", at_least=0, replaces=("warmup_ratio",)
    )
    warmup_ratio: float | None = setting(
        None,
        "That share of the run's steps, rounded up, instead of --warmup-steps.",
        at_least=0,
        at_most=1,
        replaces=("warmup_steps",),
    )
    weight_decay: float = setting(0.0, "Weight decay on every trainable tensor.", at_least=0)
    momentum: float = setting(0.0, "Momentum, for sgd.", at_least=0, at_most=1)
    adam_beta1: float = setting(0.9, "The decay of adamw's mean.", at_least=0, below=1)
    adam_beta2: float = setting(0.999, "The decay of its mean square.", at_least=0, below=1)
    adam_eps: float = setting(1e-8, "The epsilon in adamw's denominator.", above=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0 for never.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.warmup_ratio is not None and self.warmup_steps != type(self).warmup_steps:
            raise InputError("--warmup-steps and --warmup-ratio exclude each other. Pass one.")


def make_optimizer(settings: OptimizerSettings, xp: Arrays) -> Optimizer:
    betas = settings.adam_beta1, settings.adam_beta2
    optimizer: Optimizer = AdamW(xp, settings.weight_decay, *betas, eps=settings.adam_eps)
    if settings.optimizer == "sgd":
        optimizer = SGD(xp, settings.momentum, settings.weight_decay)
    return optimizer if xp.as_cpu else OnFlatBuffers(xp, optimizer)


def learning_rate(settings: OptimizerSettings, step: int, total_steps: int) -> float:
    """The rate at `step`, counted from 1. It is above 0 at both the first and the last step."""
    peak, warmup = settings.lr or 0.0, settings.warmup_steps
    if settings.warmup_ratio is not None:
        warmup = math.ceil(settings.warmup_ratio * total_steps)
    if step <= warmup:
        return peak * step / warmup
    if settings.lr_schedule == "constant":
        return peak
    if settings.lr_schedule == "linear":
        return peak * (total_steps - step + 1) / (total_steps - warmup)
    return peak * (1 + math.cos(math.pi * (step - 1 - warmup) / (total_steps - warmup))) / 2
