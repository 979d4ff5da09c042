"""The configs and splits that a data set's card declares, as the datasets library reads them.

Only the card's patterns are used, and only against the data set's own files. So no script is run,
and nothing is fetched from wherever else a card may point.
"""

import logging
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from mlxcluster.data.choice import Choice, choose_by_name, choose_declared, warn_of_unread
from mlxcluster.data.listing import UNREAD_TABLES, listed
from mlxcluster.data.naming import Part
from mlxcluster.data.source import SplitSettings
from mlxcluster.errors import InputError, first_line
from mlxcluster.text import format_suffix, open_binary, read_text

log = logging.getLogger(__name__)

CARD = "README.md"

_DECLARES_CONFIGS = re.compile(rb"\A\W*---\s.*^configs:.*^---", re.DOTALL | re.MULTILINE)
# Where a config's files are. Its other keys are options for the library's own parsers.
_UNDERSTOOD = {"data_files", "data_dir", "default", "description", "features", "version"}


def declares_configs(card: Path) -> bool:
    """Whether the card declares configs. It avoids the datasets library's slow import."""
    if not card.is_file():
        return False
    with open_binary(card) as file:
        return bool(_DECLARES_CONFIGS.match(file.read()))


def choose_by_card(
    source: SplitSettings,
    card: Path,
    config_name: str | None,
    names: Sequence[PurePosixPath],
    suffixes: Collection[str],
) -> Choice:
    configs, default = _read_configs(source, card)
    name = config_name or default or ("main" if "main" in configs else None)
    if name not in configs:
        raise InputError(
            f"{source.data} has the configs {', '.join(configs)}. Name one after a colon, as in "
            f"{(source.data or '').removesuffix(f':{config_name}')}:{next(iter(configs))}."
        )
    config = configs[name]
    if default is None and config_name is None:
        log.info(f"Of the configs of {source.data} ({listed(configs)}), {name} is read.")
    if ignored := sorted(config.keys() - _UNDERSTOOD):
        log.warning(f"Options in the card of {source.data} that are not used: {listed(ignored)}.")
    if "data_files" not in config:
        return choose_by_name(source, _files_in(config, names), suffixes)

    choice = choose_declared(source, _parts(config, names), suffixes)
    _require_every_pattern(source, config, names, choice)
    declared = {file for other in configs.values() for file in _files_in(other, names)}
    tables = [file for file in names if format_suffix(file) in (*suffixes, *UNREAD_TABLES)]
    warn_of_unread(source, [file for file in tables if file not in declared], choice)
    return choice


def _require_every_pattern(
    source: SplitSettings, config: Mapping[str, Any], names: Sequence[PurePosixPath], choice: Choice
) -> None:
    """Raise if a file pattern of a chosen split matches nothing."""
    read = {file for files in choice.values() for file in files}
    for part in _parts(config, names):
        patterns = config["data_files"][part.name]
        missing = [pattern for pattern in patterns if not _glob(config, pattern, names)]
        if missing and part.files and read.issuperset(part.files):
            raise InputError(
                f"{source.data} lacks files that its card gives for {part.name}: "
                f"{listed(missing)}. Download them, and pass the files themselves as --data."
            )


def _read_configs(source: SplitSettings, card: Path) -> tuple[dict[str, Any], str | None]:
    """Each config by its name, and the name of the default one."""
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    text = read_text(card)
    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(text).data)
        for config in configs.values():
            if patterns := config.pop("data_files", None):
                config["data_files"] = sanitize_patterns(patterns)
        default = configs.get_default_config_name()
        if not configs:
            raise ValueError("it lists none")
    except Exception as error:  # YAML's own errors, and whatever a value of the wrong type raises.
        raise InputError(
            f"The configs in the {CARD} of {source.data} cannot be read: {first_line(error)}. "
            "Correct them, or pass the files themselves as --data."
        ) from error
    # YAML reads a name such as 2024 as a number.
    by_name = {str(name): config for name, config in configs.items()}
    return by_name, None if default is None else str(default)


def _parts(config: Mapping[str, Any], names: Sequence[PurePosixPath]) -> list[Part]:
    return [
        Part(split, tuple(file for pattern in patterns for file in _glob(config, pattern, names)))
        for split, patterns in config["data_files"].items()
    ]


def _files_in(config: Mapping[str, Any], names: Sequence[PurePosixPath]) -> list[PurePosixPath]:
    if "data_files" not in config:
        return _glob(config, "**", names)
    return [file for part in _parts(config, names) for file in part.files]


def _glob(
    config: Mapping[str, Any], pattern: str, names: Sequence[PurePosixPath]
) -> list[PurePosixPath]:
    from fsspec.utils import glob_translate  # The dialect in which the library reads patterns.

    whole = posixpath.normpath(posixpath.join(str(config.get("data_dir") or ""), pattern))
    try:
        wanted = re.compile(glob_translate(whole))
    except ValueError as error:
        raise InputError(f"The card's pattern {pattern} is not valid: {error}.") from error
    return [name for name in names if wanted.match(str(name))]
