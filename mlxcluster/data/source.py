"""The settings that say where the data is, and which of its parts is which split."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlxcluster.errors import InputError
from mlxcluster.paths import user_path
from mlxcluster.settings import Settings, setting
from mlxcluster.text import codec_named

# The split of files that name none.
LONE = "all"
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, kw_only=True)
class SplitSettings(Settings):
    """Data."""

    data: str | None = setting(
        None,
        "A JSONL, JSON, CSV, TSV, Excel or Parquet file, perhaps compressed, a folder of train "
        "and validation or test files, or a hub data set. By default a small bundled sample.",
        metavar="SOURCE",
    )
    train_split: str | None = setting(
        None,
        "The split, file or subfolder of --data to train on, such as train_sft. Join several "
        "with + or *.",
        metavar="NAME",
    )
    validation_split: str | None = setting(None, "The one to validate on.", metavar="NAME")
    test_split: str | None = setting(None, "The one to test on.", metavar="NAME")

    def named_splits(self) -> dict[str, str]:
        names = self.train_split, self.validation_split, self.test_split
        return {split: name for split, name in zip(SPLITS, names, strict=True) if name}

    def refuse_named_splits(self, because: str) -> None:
        for split, name in self.named_splits().items():
            raise InputError(f"--{split}-split {name} names nothing: {self.data} {because}.")


@dataclass(frozen=True, kw_only=True)
class SourceSettings(SplitSettings):
    """Data."""

    encoding: str | None = setting(
        None, "Of text files, such as cp1250. By default it is detected.", metavar="NAME"
    )

    @classmethod
    def check(cls, raw: Mapping[str, Any], file: str | None = None) -> dict[str, Any]:
        layer = super().check(raw, file)
        if layer.get("encoding"):
            codec_named(layer["encoding"])
        return layer


def path_and_config(data: str) -> tuple[str, str | None]:
    """Split FOLDER:CONFIG in two. Anything else is returned whole."""
    folder, _, config = data.rpartition(":")
    is_drive = len(folder) == 1 and os.name == "nt"
    # Path's own checks raise for a name that is too long.
    if not folder or is_drive or os.path.exists(user_path(data)):  # noqa: PTH110
        return data, None
    return (folder, config) if os.path.isdir(user_path(folder)) else (data, None)  # noqa: PTH112
