"""`mlxcluster train --algo grpo`: reinforcement learning from reward functions."""

from pathlib import Path

from applications.grpo.outcome import outcome
from applications.grpo.plan import plan
from applications.grpo.settings import GrpoSettings
from applications.inputs import FIXED
from mlxcluster.training.application import Application

APPLICATION = Application(
    settings=GrpoSettings,
    fixed=FIXED,
    recipes=Path(__file__).parent / "recipes",
    first_run="first-run",
    plan=plan,
    outcome=outcome,
)
