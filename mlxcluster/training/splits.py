"""A run's data splits. Evaluators use them too, to know what a checkpoint has trained on."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from mlxcluster.data import Dataset, DataSettings, load_dataset
from mlxcluster.data.environment_layout import EnvironmentLayout
from mlxcluster.data.first_layout import FirstLayout
from mlxcluster.data.layouts import choose_layout
from mlxcluster.data.pairs import choose_pair_layout
from mlxcluster.data.reading import Chooser
from mlxcluster.data.splits import split_by_hash
from mlxcluster.errors import InputError
from mlxcluster.settings import options


def is_of_prompts(run: Mapping[str, Any]) -> bool:
    """Whether these are the settings of a run on prompts. A plain model has none at all."""
    return "system_prompt" in run


def chooser_for(run: Mapping[str, Any]) -> Chooser:
    return EnvironmentLayout.choose if run.get("environment") else choose_layout


def data_of(run: Mapping[str, Any], columns: Collection[str] | None = ()) -> Dataset:
    """The splits of a run's data. `--keep-best` must not select on the test rows."""
    is_first = run["data_rules"] == 1
    choose: Chooser = FirstLayout.choose if is_first else chooser_for(run)
    if "chosen_column" in run:
        choose = partial(choose_pair_layout, run["chosen_column"], run["rejected_column"])
    data = load_dataset(
        DataSettings(**{name: run.get(name) for name in options(DataSettings)}),
        columns=columns,
        validation_from_train=run.get("keep_best", False) and not is_first,
        keep_overlap=is_first,
        choose_layout=choose,
    )
    if data.train:
        return data
    if data.validation and data.test:
        raise InputError(
            f"{data.name} has only held-out rows. Add a train file, or name the rows to train on "
            "with --train-split."
        )
    lone = split_by_hash(data.everything)  # Split like a single table, whatever its name.
    return replace(data, train=lone.train, validation=lone.validation, test=lone.test)
