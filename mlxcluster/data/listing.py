"""The files of a folder, and which of them may be data."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from mlxcluster.errors import InputError

log = logging.getLogger(__name__)

MAX_DEPTH = 6
MOST_NAMES_SHOWN = 8
# Table formats that have no reader. They are listed, so as not to be skipped in silence.
UNREAD_TABLES = (".xls", ".xlsb", ".xlsm", ".ods", ".numbers", ".orc", ".avro", ".feather", ".pkl")
# Where our own commands write by default, which `--data .` would otherwise take in.
OUTPUT_FOLDERS = ("checkpoints", "eval-rollouts")

_NOT_DATA = re.compile(
    r"""(readme([-_.]\w\w)? | licen[cs]e(-\w+)? | copying) (\.(md|txt|text|rst))?
    | _(success|metadata|common_metadata|started_\d+|committed_\d+)  # Spark's
    | (dataset_infos?|dataset_dict|state)\.json | cache-\w+\.arrow  # The datasets library's
    | thumbs\.db | desktop\.ini""",
    re.VERBOSE | re.IGNORECASE,
)


def files_under(folder: Path) -> list[Path]:
    """The files that are not hidden, sorted alike on every system. Links are followed, once."""
    files, seen, too_deep = [], set(), []
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        here = Path(parent)
        seen.add(here.resolve())
        folders[:] = [
            name
            for name in sorted(folders)
            if not _is_hidden(name) and (here / name).resolve() not in seen
        ]
        if len(here.relative_to(folder).parts) >= MAX_DEPTH:
            too_deep += [here / name for name in folders]
            folders.clear()
        files += [here / name for name in sorted(names) if not _is_hidden(name)]
    if too_deep:
        log.warning(f"Folders over {MAX_DEPTH} deep are not read: {listed(too_deep)}.")
    # A broken link stays, so that reading it says what is missing.
    return [file for file in files if file.is_file() or not file.exists()]


def may_be_data(name: PurePath) -> bool:
    """False for hidden files, READMEs, licences and the metadata that tools keep beside data."""
    is_output = name.parts[0] in OUTPUT_FOLDERS
    return not (is_output or any(map(_is_hidden, name.parts)) or _NOT_DATA.fullmatch(name.name))


def listed(names: Iterable[object]) -> str:
    """For a message: the first few, and how many more."""
    texts = [str(name) for name in names]
    more = len(texts) - MOST_NAMES_SHOWN
    return ", ".join(texts[:MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__"))


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
