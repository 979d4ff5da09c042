"""`mlxcluster train --algo sft`: supervised fine-tuning, the usual stage before GRPO."""

from pathlib import Path

from applications.inputs import FIXED
from applications.sft.plan import plan
from applications.sft.settings import SftSettings
from applications.sft.workload import outcome
from mlxcluster.training.application import Application

APPLICATION = Application(
    settings=SftSettings,
    fixed=FIXED,
    recipes=Path(__file__).parent / "recipes",
    first_run="first-sft",
    plan=plan,
    outcome=outcome,
)
