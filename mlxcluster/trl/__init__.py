"""TRL's trainers and configs, for a script that changes only its imports. See docs/trl.md.

They translate their arguments and call `mlxcluster.train`. TRL itself is not needed.
"""

from mlxcluster.trl.configs import (
    DistillationConfig,
    DPOConfig,
    GRPOConfig,
    LoraConfig,
    ORPOConfig,
    SFTConfig,
)
from mlxcluster.trl.trainers import (
    DistillationTrainer,
    DPOTrainer,
    GRPOTrainer,
    ORPOTrainer,
    SFTTrainer,
)

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "LoraConfig",
    "ORPOConfig",
    "ORPOTrainer",
    "SFTConfig",
    "SFTTrainer",
]
