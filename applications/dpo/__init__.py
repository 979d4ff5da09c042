"""`mlxcluster train --algo dpo`: learning from pairs of a chosen and a rejected answer."""

from pathlib import Path

from applications.dpo.plan import plan
from applications.dpo.settings import DpoSettings
from applications.dpo.workload import outcome
from applications.inputs import FIXED
from mlxcluster.training.application import Application

APPLICATION = Application(
    settings=DpoSettings,
    fixed=(*FIXED, "loss"),  # Another's metrics would be compared with this one's.
    recipes=Path(__file__).parent / "recipes",
    first_run=None,
    plan=plan,
    outcome=outcome,
)
