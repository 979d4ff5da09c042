"""Fetching a model's files from the hub, or from a mirror of it.

Files go to the hub client's own cache. Beside them, in `outlines/`, is what was learnt of each
shard without downloading it, so that a node which has only its own shards also works offline.
"""

import contextlib
import fnmatch
import functools
import hashlib
import json
import re
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mlxcluster import disk
from mlxcluster.arrays.files import sha256_of
from mlxcluster.arrays.streamed import parse_header
from mlxcluster.cluster.shipping.progress import Download
from mlxcluster.errors import FileUnavailable, InputError, first_line
from mlxcluster.lm.shards import INDEX, WEIGHT_FILES, Outline, RemoteShard, Shard, shards_in

# Other formats' folders, and the logs of the model's own training.
UNWANTED = ["*/*", "*_results.json", "trainer_state.json"]
CONFIGS = ("config.json", "adapter_config.json")
TIMEOUT_S = 30
MOST_HEADER_BYTES = 100 << 20  # As in safetensors.
SAMPLE_BYTES = 2 << 20
REQUESTS_AT_ONCE = 8


def open_repo(name: str, wanted: list[str]) -> tuple[Path, list[Shard]]:
    """The folder in the client's cache with the files of these patterns, and the model's shards."""
    import huggingface_hub as hub
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    try:
        info = hub.model_info(name, timeout=TIMEOUT_S)  # A mirror may not list the tree.
    except Exception:  # The client raises its HTTP library's errors as well as its own.
        if not (folder := next(filter(None, (_cached(name, x) for x in CONFIGS)), None)):
            raise
        return folder, _known_shards(name, folder)
    listed = sorted(file.rfilename for file in info.siblings or [])
    files = filter_repo_objects(listed, allow_patterns=wanted, ignore_patterns=UNWANTED)
    folders = set()
    for file in sorted(files, key=CONFIGS.__contains__):  # Last, to show that the rest is there.
        cached = _cached(name, file)
        is_current = cached and cached.name == info.sha
        folders.add(cached if is_current else Path(hub.hf_hub_download(name, file)).parent)
    if len(folders) != 1 or not (folder := folders.pop()):
        raise OSError("it has no model files, or they changed during the download")
    shards = filter_repo_objects(listed, allow_patterns=WEIGHT_FILES, ignore_patterns=UNWANTED)
    outlines = _remembered(_notes(folder) / "shards.json", lambda: _outlines(name, folder, *shards))
    return folder, _shards(name, folder, outlines)


def _cached(name: str, file: str) -> Path | None:
    """The folder of the newest snapshot, if it has that file."""
    import huggingface_hub as hub

    path = hub.try_to_load_from_cache(name, file)
    return Path(path).parent if isinstance(path, str) else None


def _known_shards(name: str, folder: Path) -> list[Shard]:
    """Without the hub: from their outlines, or else from a cache that has them all."""
    with contextlib.suppress(OSError, ValueError):
        return _shards(name, folder, json.loads((_notes(folder) / "shards.json").read_bytes()))
    shards = shards_in(folder)
    if shards and (folder / INDEX).exists():
        indexed = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        lacking = [x for x in fnmatch.filter(indexed, WEIGHT_FILES) if not (folder / x).exists()]
        if lacking:
            raise OSError(f"it is out of reach, and {min(lacking)} is not in the cache")
    if not any(folder.glob("*.safetensors")):
        raise OSError("it is out of reach, and the weights are not in the cache")
    return shards


def _shards(name: str, folder: Path, outlines: dict[str, Outline | None]) -> list[Shard]:
    """One whose hash the hub does not tell is downloaded now, for the model's fingerprint."""
    return [
        HubShard(name, folder / file, outline) if outline else Shard(_download(name, folder / file))
        for file, outline in outlines.items()
    ]


class HubShard(RemoteShard):
    def __init__(self, name: str, path: Path, outline: Outline) -> None:
        super().__init__(path, outline)
        self._name = name

    def fetch(self) -> Path:
        was_here = self.path.exists()
        facts = _download(self._name, self.path).stat()
        note = _notes(self.path.parent) / f"{self.path.name}-{facts.st_mtime_ns}.json"
        if _remembered(note, lambda: sha256_of(self.path)) == self.sha256:
            return self.path
        if was_here:
            raise InputError(
                f"{self.path} differs from the hub's file. Delete {self.path.resolve()} to have "
                "it fetched again, or pass its folder as --model."
            )
        self.path.resolve().unlink()
        self.path.unlink(missing_ok=True)
        raise FileUnavailable(
            f"{self._name}'s {self.path.name} arrived damaged, and was deleted. Start again."
        )

    def sample(self, key: str) -> str:
        """Of its last rows, which hold any tokens that were added to the model."""
        first, end = (
            self.outline["start"] + x for x in self.outline["header"][key]["data_offsets"]
        )
        first = max(first, end - SAMPLE_BYTES)

        def digest() -> str:
            return hashlib.sha256(_read(self._name, self.path, first, end)).hexdigest()

        try:
            return _remembered(_notes(self.path.parent) / f"{self.path.name}@{end}.json", digest)
        except Exception as error:
            raise _unavailable(self._name, self.path, error) from error


def _download(name: str, path: Path) -> Path:
    import huggingface_hub as hub

    if path.exists():
        return path
    try:
        with Download(f"{name}'s {path.name}", "the hub") as download:
            bar: Any = _bar_for(download)
            hub.hf_hub_download(name, path.name, revision=path.parent.name, tqdm_class=bar)
    except Exception as error:
        raise _unavailable(name, path, error) from error
    return path


def _unavailable(name: str, path: Path, error: Exception) -> FileUnavailable:
    return FileUnavailable(
        f"This node needs {name}'s {path.name}, which is not in its cache, and the hub did not "
        f"serve it ({first_line(error)}). Check the network and the free space, and start again."
    )


def _bar_for(download: Download) -> type:
    """In place of the client's own, which would break the line that shows a run's progress."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, disable=True)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            download.advance_to(int(self.n), int(self.total or 0))

        def update_transfer(self, n: float | None = 1) -> None:
            """With this method, the client opens no second bar for compressed bytes."""

    return Bar


def _outlines(name: str, folder: Path, *files: str) -> dict[str, Outline | None]:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        found = pool.map(functools.partial(_outline, name), (folder / file for file in files))
        return dict(zip(files, found, strict=True))


def _outline(name: str, path: Path) -> Outline | None:
    import huggingface_hub as hub

    facts = hub.get_hf_file_metadata(_url(name, path), timeout=TIMEOUT_S)
    if not re.fullmatch("[0-9a-f]{64}", facts.etag or ""):
        return None
    [length] = struct.unpack("<Q", _read(name, path, 0, 8))
    if length > MOST_HEADER_BYTES:
        raise OSError(f"{path.name} is no safetensors file")
    header = parse_header(_read(name, path, 8, 8 + length))
    return {"sha256": facts.etag, "size": facts.size, "start": 8 + length, "header": header}


def _read(name: str, path: Path, first: int, end: int) -> bytes:
    """Those bytes of a file. A mirror that ignores the range is read only as far as them."""
    from huggingface_hub.utils import (  # type: ignore[attr-defined]
        build_hf_headers,
        hf_raise_for_status,
        http_stream_backoff,
    )

    headers = build_hf_headers() | {"Range": f"bytes={first}-{end - 1}"}
    options: Any = {"headers": headers, "timeout": TIMEOUT_S, "follow_redirects": True}
    with http_stream_backoff("GET", _url(name, path), **options) as response:
        hf_raise_for_status(response)
        at, found = first if response.status_code == 206 else 0, bytearray()
        for piece in response.iter_bytes():
            found += piece[max(0, first - at) : end - at]
            at += len(piece)
            if at >= end:
                return bytes(found)
    raise OSError(f"{path.name} is cut short")


def _url(name: str, path: Path) -> str:
    import huggingface_hub as hub

    return hub.hf_hub_url(name, path.name, revision=path.parent.name)


def _notes(snapshot: Path) -> Path:
    return snapshot.parents[1] / "outlines" / snapshot.name


def _remembered(path: Path, find: Callable[[], Any]) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    found = find()
    with contextlib.suppress(OSError):  # The cache may be read-only.
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_json(path, found)
    return found
