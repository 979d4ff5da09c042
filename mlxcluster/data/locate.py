"""Which files `--data` means, and the split that each belongs to."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from mlxcluster.data import arithmetic
from mlxcluster.data.source import LONE as LONE
from mlxcluster.data.source import SplitSettings
from mlxcluster.data.tables import SUFFIXES, check_size
from mlxcluster.errors import InputError, first_line
from mlxcluster.paths import user_path
from mlxcluster.text import format_suffix

MAX_DEPTH = 6
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}
_DEFAULT_SUBSETS = (".", "data", "default", "main")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w./-]+))?", re.ASCII)


def locate(source: SplitSettings, suffixes: Sequence[str] = SUFFIXES) -> dict[str, list[Path]]:
    """Files by split, or under LONE where they name no split."""
    data = source.data
    if not data:
        raise InputError("--data is empty. Pass a file, a folder or a hub data set.")
    path = user_path(data)
    if path.is_dir():
        found = [file for depth in ("*", "*/*") for file in path.glob(depth) if file.is_file()]
        names = [file.relative_to(path).as_posix() for file in found]
        chosen = _choose(data, names, None, suffixes)
        return {split: [path / name for name in names] for split, names in chosen.items()}
    if path.exists():
        return {LONE: [path]}
    if data == arithmetic.NAME:
        return arithmetic.files()
    hub_name = _HUB_NAME.fullmatch(data)
    if not hub_name or format_suffix(path) in suffixes:
        raise InputError(f"--data {data} does not exist. Pass a file, a folder or a hub data set.")
    return _download(hub_name[1], hub_name[2], suffixes)


def table_files(source: SplitSettings) -> list[Path]:
    return [file for files in locate(source).values() for file in files]


def files_under(folder: Path) -> list[Path]:
    """In one order on every system, without hidden ones. Links are followed, but not in circles."""
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        seen.add(here.resolve())
        is_deep = len(here.relative_to(folder).parts) >= MAX_DEPTH
        folders[:] = [
            name
            for name in sorted(folders)
            if not (is_deep or _is_hidden(name) or (here / name).resolve() in seen)
        ]
        files += [here / name for name in sorted(names) if not _is_hidden(name)]
    return [file for file in files if file.is_file()]


def tenth_of(identity: bytes) -> int:
    """Which tenth of a lone split an example falls in. Held-out results rest on this rule."""
    return int.from_bytes(hashlib.sha256(identity).digest()[:8], "big") % 10


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__"))


def _download(repo: str, subset: str | None, suffixes: Sequence[str]) -> dict[str, list[Path]]:
    import huggingface_hub as hub

    try:
        try:
            tree = hub.HfApi().list_repo_tree(repo, repo_type="dataset", recursive=True)
            sizes = {entry.path: getattr(entry, "size", 0) for entry in tree}
        except Exception as error:  # Without a network, what was downloaded before will do.
            cache = Path(hub.constants.HF_HUB_CACHE, "datasets--" + repo.replace("/", "--"))
            if not (cache / "refs/main").exists():
                raise error from None
            root = cache / "snapshots" / (cache / "refs/main").read_text(encoding="utf-8")
            sizes = {file.relative_to(root).as_posix(): 0 for file in root.rglob("*")}
        chosen = _choose(repo, sizes, subset, suffixes)
        check_size(repo, sum(sizes[name] for names in chosen.values() for name in names))
        return {
            split: [Path(hub.hf_hub_download(repo, name, repo_type="dataset")) for name in names]
            for split, names in chosen.items()
        }
    except InputError:
        raise
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"--data {repo} is no file or folder here, and the hub did not serve it "
            f"({first_line(error)}). Check the name and the network, or run `hf auth login`."
        ) from error


def _choose(
    source: str, names: Iterable[str], subset: str | None, suffixes: Sequence[str]
) -> dict[str, list[str]]:
    """Pick one subset's files, in one format, from a listing."""
    subsets: dict[str, dict[str, list[str]]] = {}
    for path in sorted(map(PurePosixPath, names)):
        hidden = any(map(_is_hidden, path.parts))
        if format_suffix(path) in suffixes and not hidden and path.name not in _NOT_DATA:
            by_folder = split_of(path.parent.name)
            folder = path.parent.parent if by_folder else path.parent
            split = by_folder or split_of(path.stem) or LONE
            subsets.setdefault(str(folder), {}).setdefault(split, []).append(str(path))
    if not subsets:
        raise InputError(f"{source} holds no JSONL, JSON, CSV, TSV or Parquet file.")

    trainable = [name for name in subsets if "train" in subsets[name]] or list(subsets)
    if subset is None:
        only = trainable[0] if len(trainable) == 1 else None
        subset = next((name for name in _DEFAULT_SUBSETS if name in trainable), only)
    if subset not in subsets:
        raise InputError(
            f"{source} has the subsets {', '.join(subsets)}. Name one: as a folder, "
            "or for a hub data set as OWNER/NAME:SUBSET."
        )
    splits = subsets[subset]
    if "train" in splits:
        return {
            split: _one_format(files, suffixes) for split, files in splits.items() if split != LONE
        }
    if LONE not in splits:
        return splits
    files = [name for split_files in splits.values() for name in split_files]
    if len(files) > 1:
        raise InputError(
            f"{source} has no train file (found: {', '.join(files[:8])}). "
            "Name the files train, validation and test, or pass one of them."
        )
    return {LONE: files}


def split_of(name: str) -> str | None:
    words = re.split(r"[^a-z]+", name.lower())
    return next((s for word in words for s, known in _SPLIT_WORDS.items() if word in known), None)


def _one_format(names: list[str], suffixes: Sequence[str]) -> list[str]:
    """train.csv beside train.jsonl is one table twice, not two shards."""
    suffix = min((format_suffix(PurePosixPath(name)) for name in names), key=suffixes.index)
    return [name for name in names if format_suffix(PurePosixPath(name)) == suffix]
