"""Small things that several applications do alike."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Backend, Host, Params
from mlxcluster.arrays.files import sha256_of
from mlxcluster.collectives import Group
from mlxcluster.data.source import path_and_config
from mlxcluster.lm.datum import Datum
from mlxcluster.models.factory import Factory
from mlxcluster.models.language import Language
from mlxcluster.models.segments import Context, Fetch, SegmentedModel
from mlxcluster.paths import user_path
from mlxcluster.training.application import Records, Summary
from mlxcluster.training.run_folder import METRICS, RunFolder
from mlxcluster.training.sampler import Draw
from mlxcluster.training.segmented import SegmentedWorkload
from mlxcluster.training.settings import TrainSettings

DataOf = Callable[[Sequence[int]], list[Datum]]


class LanguageWorkload(SegmentedWorkload):
    """A segmented language model, and the data of some training or held-out examples."""

    def __init__(
        self,
        language: Language,
        xp: Backend,
        dtype: str,
        seed: int,
        train: DataOf,
        held_out: DataOf,
    ) -> None:
        super().__init__(language.model, xp, dtype, seed)
        self._language, self._train, self._held_out = language, train, held_out

    def initial(self) -> Fetch:
        self._language.check_start()
        return super().initial()

    def batch(self, draws: Sequence[Draw]) -> Any:
        data = self._train([draw.example for draw in draws])
        return self._language.batch(data)

    def tokens(self, batch: Context, records: Records) -> int:
        return self._language.tokens(batch.batch)

    def held_out(self, examples: Sequence[int]) -> Any:
        return self._language.batch(self._held_out(examples))

    def check_fleet(self, weights: Params, group: Group) -> None:
        self._language.check_fleet(group)

    def save(self, fetch: Fetch, folder: Path) -> None:
        def any_tensor(name: str) -> Host:
            return (self.model.initial if self.tensors[name].role == "frozen" else fetch)(name)

        self._language.save(any_tensor, folder)

    def saved(self, folder: Path) -> Fetch:
        return self._language.saved(folder)


def redeclare(name: str, default: Any, help: str | None = None) -> Any:
    """A setting that every run has, with an application's own default."""
    [field] = (field for field in dataclasses.fields(TrainSettings) if field.name == name)
    metadata = {**field.metadata, "help": help or field.metadata["help"]}
    return dataclasses.field(default=default, metadata=metadata)


def describe(name: str, model: SegmentedModel) -> str:
    count = sum(model.tensors[tensor].size for tensor in model.names("trainable"))
    return f"{name}, {count:,} weights"


def fingerprints(model: SegmentedModel | Factory, data: str) -> dict[str, str]:
    """Ranks must run the same file, but a resume may follow an edit of it."""
    if isinstance(model, Factory):
        file = sha256_of(model.path)[:16]
        return {"the model": model.function, "the model's file": file, "the data": data}
    shapes = json.dumps(dict(model.tensors)).encode()
    return {"the model": hashlib.sha256(shapes).hexdigest()[:16], "the data": data}


def before_and_after(folder: RunFolder, metric: str, form: str, examples: str) -> Summary:
    for key, what in ((f"val_{metric}", "held-out"), (metric, "training")):
        if values := [line[key] for line in folder.read(METRICS) if line.get(key) is not None]:
            text = f"{values[0]:{form}} before, {values[-1]:{form}} after (on {what} {examples})"
            return {metric.capitalize(): text}
    return {}


def absolute(data: str | None) -> str | None:
    """So that a resume finds local data from any working folder."""
    typed, config = path_and_config(data or "")
    if not data or not (path := user_path(typed)).exists():
        return data
    return f"{path.resolve()}:{config}" if config else str(path.resolve())
