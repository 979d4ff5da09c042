"""Which files `--data` means, and the split that each belongs to."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from mlxcluster.data import arithmetic, calculator, environment_layout, gym, hub, saved
from mlxcluster.data.cards import CARD, choose_by_card, declares_configs
from mlxcluster.data.choice import Choice, choose_by_name
from mlxcluster.data.listing import files_under, may_be_data
from mlxcluster.data.naming import split_of
from mlxcluster.data.source import LONE, SplitSettings, path_and_config
from mlxcluster.data.tables import SUFFIXES
from mlxcluster.errors import InputError
from mlxcluster.paths import user_path
from mlxcluster.text import format_suffix

__all__ = ["LONE", "locate", "split_of", "table_files", "tenth_of"]

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w ./+=-]+))?", re.ASCII)
_GENERATED = {
    arithmetic.NAME: arithmetic.files,
    calculator.PROBLEMS: calculator.problem_files,
    calculator.EPISODES: calculator.episode_files,
    environment_layout.SEEDS: environment_layout.seed_files,
}


def locate(
    source: SplitSettings, suffixes: Collection[str] = SUFFIXES, *, into_memory: bool = False
) -> dict[str, list[Path]]:
    """Files under train, validation and test, any of which may be absent, or else under LONE.

    Data that is to be read `into_memory` is not downloaded if it is too large for that.
    """
    if not source.data:
        raise InputError("--data is empty. Pass a file, a folder or a hub data set.")
    typed, config = path_and_config(source.data)
    path = user_path(typed)
    if os.path.isdir(path):  # noqa: PTH112  (Path's raises for a name that is too long)
        choice = _choose_in_folder(source, path, config, suffixes)
        return {split: [_present(path / x) for x in names] for split, names in choice.items()}
    if os.path.exists(path):  # noqa: PTH110
        source.refuse_named_splits("is one file")
        return {LONE: [path]}
    if source.data in _GENERATED or source.data.startswith(gym.PREFIX):
        source.refuse_named_splits("has fixed splits")
        return _GENERATED[source.data]() if source.data in _GENERATED else gym.files(source.data)
    hub_name = _HUB_NAME.fullmatch(source.data)
    if not hub_name or format_suffix(path) in suffixes:
        raise InputError(
            f"--data {source.data} does not exist. Pass a file, a folder or a hub data set."
        )
    return hub.download(source, hub_name[1], hub_name[2], suffixes, into_memory=into_memory)


def table_files(source: SplitSettings) -> list[Path]:
    """What another node needs of a folder, to locate the same splits in its copy."""
    return with_record(source, locate(source).values())


def with_record(source: SplitSettings, splits: Iterable[list[Path]]) -> list[Path]:
    """The splits' files, and the card or saved data set's metadata that declares them."""
    files = [file for split in splits for file in split]
    folder = user_path(path_and_config(source.data or "")[0])
    record = record_of(folder)
    return [*files, record] if record else files


def record_of(folder: Path) -> Path | None:
    """The file that declares the folder's splits, if one does."""
    if declares_configs(folder / CARD):
        return folder / CARD
    return folder / saved.SPLITS_RECORD if (folder / saved.SPLITS_RECORD).is_file() else None


def names_under(folder: Path) -> list[PurePosixPath]:
    """The paths, from the folder, of the files that may be data."""
    names = (PurePosixPath(file.relative_to(folder).as_posix()) for file in files_under(folder))
    return list(filter(may_be_data, names))


def tenth_of(identity: bytes) -> int:
    """Which tenth of unsplit data an example falls in. Held-out results depend on this rule."""
    return int.from_bytes(hashlib.sha256(identity).digest()[:8], "big") % 10


def _present(file: Path) -> Path:
    if not file.exists():
        raise InputError(f"{file} is a link that leads nowhere. Restore its target, or remove it.")
    return file


def _choose_in_folder(
    source: SplitSettings, folder: Path, config: str | None, suffixes: Collection[str]
) -> Choice:
    names = saved.without_stale_shards(folder, sorted(names_under(folder)))
    record = record_of(folder)
    if record and record.name == CARD:
        return choose_by_card(source, record, config, names, suffixes)
    if record and not config:
        return saved.choose_saved(source, record, names, suffixes)
    return choose_by_name(source, names, suffixes, PurePosixPath(config) if config else None)
