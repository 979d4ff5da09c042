"""`mlxcluster train --algo pretrain`: teach a language model running text, new or trained."""

from pathlib import Path

from applications.common import before_and_after
from applications.pretrain.plan import plan
from applications.pretrain.settings import PretrainSettings
from mlxcluster.data.corpus import text_files
from mlxcluster.training.application import Application

APPLICATION = Application(
    settings=PretrainSettings,
    fixed=("seq_len",),
    recipes=Path(__file__).parent / "recipes",
    first_run="first-pretrain",
    plan=plan,
    outcome=lambda folder: before_and_after(folder, "loss", ".3f", "text"),
    data_files=text_files,
)
