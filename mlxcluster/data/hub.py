"""A data set on the hub. Its card and listing choose the files, and only those are downloaded.

`datasets.load_dataset` would convert every split and column first, and contact hosts other than the
hub, some with no timeout.
"""

import contextlib
import json
import logging
import queue
import shutil
import threading
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from mlxcluster.data.cards import CARD, choose_by_card, declares_configs
from mlxcluster.data.choice import Choice, choose_by_name
from mlxcluster.data.listing import may_be_data
from mlxcluster.data.source import SplitSettings
from mlxcluster.data.tables import SUFFIXES, check_size
from mlxcluster.errors import InputError, first_line
from mlxcluster.text import format_suffix
from mlxcluster.units import size

log = logging.getLogger(__name__)

TIMEOUT_S = 30
# The listing is kept in the client's cache, since cached files alone cannot show that one is
# missing.
LISTING = "mlxcluster-listing.json"


def download(
    source: SplitSettings,
    name: str,
    config: str | None,
    suffixes: Collection[str],
    *,
    into_memory: bool,
) -> dict[str, list[Path]]:
    repository = Repository(name)
    choice = _choose(source, repository, config, suffixes)
    chosen = [str(file) for files in choice.values() for file in files]
    if into_memory:
        check_size(name, sum(repository.sizes[file] for file in chosen))
    repository.check_room(chosen)
    return {split: [repository.fetch(str(x)) for x in files] for split, files in choice.items()}


def _choose(
    source: SplitSettings, repository: "Repository", config: str | None, suffixes: Collection[str]
) -> Choice:
    names = sorted(filter(may_be_data, map(PurePosixPath, repository.sizes)))
    if CARD in repository.sizes and declares_configs(card := repository.fetch(CARD)):
        return choose_by_card(source, card, config, names, suffixes)
    formats = set(map(format_suffix, names))
    if ".py" in formats and formats.isdisjoint(suffixes):
        raise InputError(
            f"{repository.name} builds its data with a script, and those are never run. Pass a "
            "copy of it in Parquet or JSONL."
        )
    if not formats.isdisjoint(SUFFIXES):  # Beside tables, text files are notes.
        suffixes = SUFFIXES
    return choose_by_name(source, names, suffixes, PurePosixPath(config) if config else None)


class Repository:
    """A repository's files: as on the hub, or when offline, as last downloaded."""

    def __init__(self, name: str) -> None:
        from huggingface_hub.constants import HF_HUB_CACHE

        self.name = name
        self._cache = Path(HF_HUB_CACHE, "datasets--" + name.replace("/", "--"))
        self._outage: Exception | None = None
        try:
            self.sizes = _list_files(name)
        except Exception as error:  # The client raises its HTTP library's errors besides its own.
            self._outage = error
            self.sizes = self._cached_sizes()
            if not self.sizes:
                raise self._explain(error) from error
            log.info(f"The hub did not answer, so {name} is read as it was downloaded before.")

    def check_room(self, files: Sequence[str]) -> None:
        from huggingface_hub import try_to_load_from_cache

        def is_cached(file: str) -> bool:
            return isinstance(try_to_load_from_cache(self.name, file, repo_type="dataset"), str)

        needed = sum(self.sizes[file] for file in files if not is_cached(file))
        if not needed or self._outage:
            return
        disk = next(folder for folder in self._cache.absolute().parents if folder.exists())
        if needed > (free := shutil.disk_usage(disk).free):
            raise InputError(
                f"{self.name} takes {size(needed)}, and {disk} has {size(free)} free. Name a "
                "smaller config or split, or set HF_HOME to a folder on another disk."
            )
        log.info(f"Downloading {size(needed)} of {self.name}.")

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        is_offline = self._outage is not None
        try:
            path = hf_hub_download(
                self.name, file, repo_type="dataset", local_files_only=is_offline
            )
        except Exception as error:
            raise self._explain(self._outage or error, file) from error
        if not is_offline:
            with contextlib.suppress(OSError):  # A cache may be shared, and read-only.
                self._remember()
        return Path(path)

    def _remember(self) -> None:
        listing, text = self._cache / LISTING, json.dumps(self.sizes)
        if not listing.exists() or listing.read_text("utf-8") != text:
            listing.write_text(text, "utf-8")

    def _cached_sizes(self) -> dict[str, int]:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self._cache / LISTING).read_text("utf-8"))
        with contextlib.suppress(OSError):  # Downloaded by another program.
            snapshot = self._cache / "snapshots" / (self._cache / "refs/main").read_text("utf-8")
            files = [file for file in snapshot.rglob("*") if file.is_file()]
            return {file.relative_to(snapshot).as_posix(): file.stat().st_size for file in files}
        return {}

    def _explain(self, error: Exception, file: str | None = None) -> InputError:
        from huggingface_hub.constants import ENDPOINT
        from huggingface_hub.errors import GatedRepoError

        if isinstance(error, GatedRepoError):
            return InputError(
                f"{self.name} is a gated data set. Accept its terms at {ENDPOINT}/datasets/"
                f"{self.name}, and then run `hf auth login` or set HF_TOKEN, on every machine."
            )
        if file:
            return InputError(
                f"{file} of {self.name} is not downloaded, and the hub did not serve it "
                f"({first_line(error)}). Check the network and the room on the disk."
            )
        return InputError(
            f"--data {self.name} is no file or folder here, and the hub did not serve it "
            f"({first_line(error)}). Check the name and the network, or run `hf auth login`."
        )


def _list_files(name: str) -> dict[str, int]:
    """Each file's size. The client takes no timeout for this, so it runs in a thread."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    entries: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask() -> None:
        try:
            for entry in HfApi().list_repo_tree(name, repo_type="dataset", recursive=True):
                entries.put(entry)
            entries.put(None)
        except Exception as error:
            entries.put(error)

    threading.Thread(target=ask, daemon=True).start()
    sizes = {}
    try:
        while (entry := entries.get(timeout=TIMEOUT_S)) is not None:
            if isinstance(entry, Exception):
                raise entry
            if isinstance(entry, RepoFile):
                sizes[entry.path] = entry.size
    except queue.Empty:
        raise TimeoutError(f"no answer in {TIMEOUT_S} s") from None
    return sizes
