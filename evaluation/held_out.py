"""The rows to evaluate on: held out, and used neither to train nor to select the checkpoint."""

import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlxcluster.collectives import Group
from mlxcluster.data import Dataset, DataSettings, Examples, load_dataset
from mlxcluster.data.locate import split_of
from mlxcluster.errors import InputError
from mlxcluster.paths import user_path
from mlxcluster.settings import options
from mlxcluster.training.checkpoints import trained_with
from mlxcluster.training.splits import chooser_for, data_of, is_of_prompts

log = logging.getLogger(__name__)

Trained = Mapping[str, Any]  # A checkpoint's settings.


def is_same_data(data: str | None, other: str | None) -> bool:
    if data is None or other is None:
        return data == other
    return user_path(other).resolve() == user_path(data).resolve()


def read(settings: DataSettings, trained: Trained, columns: Collection[str] | None = ()) -> Dataset:
    """Read the data. A checkpoint's own data is split as its run split it."""
    if is_of_prompts(trained) and is_same_data(settings.data, trained["data"]):
        return data_of(
            {**trained, **vars(settings), "environment": trained.get("environment")}, columns
        )
    return load_dataset(settings, columns=columns, choose_layout=chooser_for(vars(settings)))


def choose_split(data: Dataset, source: str | None, asked: str, trained: Trained) -> str:
    if asked != "auto":
        return asked
    # A file called test.csv is held out as a whole, unless this very file was trained on.
    path = Path(source or "")
    is_named_so = path.suffix and split_of(path.stem) in ("test", "validation")
    if is_named_so and not is_same_data(source, trained.get("data")):
        return "all"
    return "test" if data.test else "validation"


def rows_of(data: Dataset, split: str, asked: str) -> Examples:
    if not (examples := data.everything if split == "all" else getattr(data, split)):
        raise InputError(
            f"{data.name} has no {'held-out' if asked == 'auto' else split} rows among "
            f"its {len(data.everything)}. To evaluate on all of them, pass --split all."
        )
    return examples


def unseen(
    examples: Examples, data: Dataset, settings: DataSettings, trained: Trained, group: Group
) -> Examples:
    """Without the rows that this run or an earlier one trained on, or chose its best step by.

    The leader finds them, since the others need not have the training data.
    """
    found: dict[str, list[int]] = {}
    for how, seen in _seen(data, settings, trained) if group.rank == 0 else ():
        found.setdefault(how, []).extend(examples.shares_prompt(seen).nonzero()[0].tolist())
    is_kept = np.ones(len(examples), bool)
    for how, rows in group.gather_json(found)[0].items():
        is_kept[rows] = False
        if not is_kept.any():
            raise InputError(
                f"All {len(examples)} rows are ones that {how}. Pass other --data, or to score "
                "them all the same, --split all or --split validation."
            )
        if rows:
            log.warning(f"Rows that {how} are left out: {len(set(rows))} of them.")
    return examples.take(is_kept)


def _seen(
    data: Dataset, settings: DataSettings, trained: Trained
) -> Iterator[tuple[str, Examples]]:
    for stage in _stages(trained):
        is_read_alike = all(getattr(settings, x) == stage.get(x) for x in options(DataSettings))
        try:
            theirs = data if stage is trained and is_read_alike else data_of(stage)
        except InputError as error:
            log.warning(f"Overlap with the training rows cannot be checked: {error}")
            continue
        yield "the checkpoint was trained on", theirs.train
        if stage.get("keep_best"):
            yield "--keep-best chose its step by", _validated(theirs, stage)


def _stages(trained: Trained) -> Iterator[Trained]:
    seen = set()
    while is_of_prompts(trained) and trained["model"] not in seen:
        seen.add(trained["model"])
        yield trained
        trained = trained_with(Path(trained["model"]))


def _validated(data: Dataset, trained: Trained) -> Examples:
    candidates, count = data.validation or data.test, trained["val_examples"]
    if trained["algo"] == "sft":
        candidates = candidates.take(candidates.has_answer())
    if trained["data_rules"] == 1:
        return candidates[:count]
    return candidates.sample(count)
