"""A command as its joiners get it, who show it in their process lists and cache its files.

Keys that only the first node needs are left out. A URL's password is masked, and travels among
the job's variables instead.
"""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.passwords import masked_url
from mlxcluster.settings import read_yaml, to_yaml


def without_keys(words: Sequence[str]) -> list[str]:
    flags = {"--code", "--api-key"} if words[0] == "serve" else {"--code"}  # A script has its own.
    cut = words.index("--") if "--" in words else len(words)
    pairs = zip(["", *words], words[:cut], strict=False)
    kept = [word for before, word in pairs if not flags & {before, word.partition("=")[0]}]
    return [*kept, *words[cut:]]


def censor_files(parcel: Parcel, settings: PlacementSettings, folder: Path) -> None:
    """Serve --config and checkpoints' manifests from censored copies in `folder`."""
    for i, (place, file) in enumerate(parcel.files.items()):
        with contextlib.suppress(FileNotFoundError):  # The listing names it.
            if place == parcel.config:
                text = _censored_config(file)
            elif place in parcel.manifests:  # Those of release 0.1 hold a URL's password.
                text = settings.without_passwords(file.read_bytes().decode(errors="replace"))
            else:
                continue
            (copy := folder / f"censored-{i}").write_bytes(text.encode())
            parcel.files[place] = copy


def _censored_config(file: Path) -> str:
    values = {name: x for name, x in read_yaml(file).items() if name not in ("code", "api_key")}
    urls = {name: masked_url(x) for name, x in values.items() if x and name.endswith("_url")}
    return to_yaml(values | urls)
