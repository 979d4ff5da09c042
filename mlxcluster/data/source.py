"""Where the data is, and which of its parts plays which split."""

from dataclasses import dataclass

from mlxcluster.settings import Settings, setting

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


@dataclass(frozen=True, kw_only=True)
class SourceSettings(SplitSettings):
    """Data."""

    encoding: str | None = setting(
        None, "Of text files, such as cp1250. By default it is detected.", metavar="NAME"
    )
