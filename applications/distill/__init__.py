"""`mlxcluster train --algo distill`: the student samples, and a teacher scores its tokens."""

from pathlib import Path

from applications.distill.plan import outcome, plan
from applications.distill.settings import DistillSettings
from applications.inputs import FIXED
from mlxcluster.training.application import Application

APPLICATION = Application(
    settings=DistillSettings,
    fixed=FIXED,
    recipes=Path(__file__).parent / "recipes",
    first_run="first-distill",
    plan=plan,
    outcome=outcome,
)
