"""TRL's trainers and configs, for a script that changes only its imports. See docs/trl.md.

They translate their arguments and call `mlxcluster.train`. TRL itself is not needed.
"""

from mlxcluster.trl.configs import GRPOConfig, LoraConfig, SFTConfig
from mlxcluster.trl.trainers import GRPOTrainer, SFTTrainer

__all__ = ["GRPOConfig", "GRPOTrainer", "LoraConfig", "SFTConfig", "SFTTrainer"]
