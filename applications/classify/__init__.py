"""`mlxcluster train --algo classify`: teach a model the classes of images."""

from pathlib import Path

from applications.classify.plan import fits, plan
from applications.classify.settings import ClassifySettings
from applications.common import before_and_after
from mlxcluster.data.images import image_files
from mlxcluster.training.application import Application

APPLICATION = Application(
    settings=ClassifySettings,
    fixed=("image_size",),
    recipes=Path(__file__).parent / "recipes",
    first_run="lenet-mnist",
    plan=plan,
    outcome=lambda folder: before_and_after(folder, "accuracy", ".1%", "images"),
    fits=fits,
    data_files=image_files,
)
