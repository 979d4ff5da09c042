"""How a run is spread over its ranks."""

from dataclasses import dataclass
from typing import Literal

from mlxcluster.algorithms.nodes import MemorySettings
from mlxcluster.errors import InputError
from mlxcluster.optim import OptimizerSettings
from mlxcluster.settings import setting

OTHER_NAMES = {"classicdp": "dp", "mp_pipeline": "pipeline"}


@dataclass(frozen=True, kw_only=True)
class ParallelSettings(OptimizerSettings, MemorySettings):
    """Parallelism."""

    parallel: Literal[
        "auto", "dp", "fsdp", "syncps", "edp", "diloco", "mp", "pipeline", "ep",
        "classicdp", "mp_pipeline",
    ] = setting(
        "auto",
        "How the ranks share the work. auto is dp if the model fits on every rank, and else the "
        "fastest split that fits. classicdp is dp, and mp_pipeline is pipeline.",
    )  # fmt: skip
    grad_accum: int | None = setting(
        None,
        "Micro-batches that a rank cuts its part of a batch into, to save memory. By default 1, "
        "and 4 for each rank of a pipeline.",
        at_least=1,
        at_most=65536,
    )
    balance: bool = setting(
        True,
        "Give faster ranks more of each batch: on by default, for dp, fsdp stages 0 and 1, syncps "
        "and diloco.",
    )
    fsdp_stage: int = setting(
        3,
        "What fsdp shards: 0 nothing, 1 the optimizer, 2 the gradients too, 3 the weights too.",
        at_least=0,
        at_most=3,
    )
    staleness_bound: int | None = setting(
        None,
        "How many updates a gradient may be behind. For dp and fsdp stages 0 and 1, by default 0; "
        "for edp, by default 4 for each rank.",
        at_least=0,
        at_most=1024,
    )
    local_steps: int = setting(50, "diloco's steps between two exchanges.", at_least=1)
    outer_lr: float = setting(0.7, "The rate of diloco's outer update.", above=0)
    outer_momentum: float = setting(0.9, "Its Nesterov momentum.", at_least=0, at_most=1)
    compress: Literal["none", "int8", "topk"] = setting(
        "none", "How diloco shrinks what it sends. What is left out goes with the next exchange."
    )
    topk_fraction: float = setting(0.05, "The share of values that topk sends.", above=0, at_most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "parallel", OTHER_NAMES.get(self.parallel, self.parallel))
        self.allowed_bytes()
        is_sharded = self.parallel == "fsdp" and self.fsdp_stage > 1
        may_lag = self.parallel in ("auto", "dp", "fsdp", "edp") and not is_sharded
        if self.staleness_bound and not may_lag:
            raise InputError(
                f"--staleness-bound is for dp, edp and fsdp stages 0 and 1, not {self.strategy}. "
                "Pass --staleness-bound 0."
            )
        if self.compress != "none" and self.parallel != "diloco":
            raise InputError(
                f"--compress is for --parallel diloco, not {self.strategy}. Pass --compress none."
            )

    @property
    def strategy(self) -> str:
        return f"fsdp stage {self.fsdp_stage}" if self.parallel == "fsdp" else self.parallel

    @property
    def splits_model(self) -> bool:
        """Whether no rank holds all the weights."""
        return self.parallel in ("mp", "pipeline") or self.needs_segments

    @property
    def needs_segments(self) -> bool:
        """Whether even a language model must be a chain of segments, rather than of stages."""
        return self.strategy in ("fsdp stage 3", "ep")

    @property
    def cannot_split(self) -> str:
        return (
            f"{self.strategy} splits a model in a way that this one does not allow. "
            "Pass --parallel pipeline, or --parallel fsdp with --fsdp-stage 2."
        )

    @property
    def is_asynchronous(self) -> bool:
        return self.parallel in ("edp", "diloco") or bool(self.staleness_bound)

    def micro_batches(self, ranks: int) -> int:
        if self.parallel == "pipeline" and ranks > 1:
            return self.pipeline_micro_batches(ranks)
        return self.grad_accum or 1

    def pipeline_micro_batches(self, stages: int) -> int:
        return self.grad_accum or 4 * stages
