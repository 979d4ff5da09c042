"""Rows for an environment, which may make the whole problem from their other columns."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mlxcluster.data import layouts
from mlxcluster.data.arithmetic import generated_files
from mlxcluster.data.example import Example
from mlxcluster.data.rows import Row, is_blank
from mlxcluster.data.settings import DataSettings
from mlxcluster.errors import InputError

# The data of an environment that is given none.
SEEDS = "seeds"
_SEEDS = {"train": range(1000), "validation": range(1000, 1200), "test": range(1200, 1600)}


@dataclass(frozen=True)
class EnvironmentLayout(layouts.Layout):
    """A row needs no prompt, and rows are the same problem only if all their cells are.

    One with a prompt and an answer goes by its prompt as ever, so that it is not held out here
    after SFT has trained on it.
    """

    has_plain_rows = False

    all_columns: tuple[str, ...] = ()

    @classmethod
    def choose(cls, settings: DataSettings, columns: list[str], file: str) -> "EnvironmentLayout":
        try:
            usual = layouts.choose_layout(settings, columns, file)
        except InputError:
            if layouts.named_columns(settings):
                raise
            usual = layouts.Layout()
        return cls(**asdict(usual), all_columns=tuple(columns))

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*super().columns, *self.all_columns]))

    def __str__(self) -> str:
        return ", ".join(filter(None, [super().__str__(), "all columns to the environment"]))

    def split_text(self, example: Example) -> str:
        if example.has_answer:
            return super().split_text(example)
        cells = {name: x for name, x in example.row.values.items() if not is_blank(x)}
        return json.dumps(cells, sort_keys=True, default=str)

    def indexed(self, example: Example) -> Example:
        if example.has_answer:
            return example
        first, *rest = example.messages
        return replace(example, messages=[{**first, "content": self.split_text(example)}, *rest])

    def _example(self, row: Row) -> Example | None:
        if row.is_blank():
            return None
        empty = [{"role": "user", "content": ""}]
        return super()._example(row) or Example(self._with_system(row, empty), row)


def seed_files() -> dict[str, list[Path]]:
    return generated_files(SEEDS, _SEEDS, lambda split: ({"seed": x} for x in _SEEDS[split]))
