"""Removing secrets from what other nodes are sent, since they show the command and cache files.

Keys that only the first node needs are left out. A URL's password is masked, and travels among the
job's variables instead.
"""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.passwords import masked_url
from mlxcluster.settings import read_yaml, to_yaml


def without_keys(words: Sequence[str]) -> list[str]:
    # A script may have an --api-key of its own.
    flags = {"--code", "--api-key"} if words[0] == "serve" else {"--code"}
    cut = words.index("--") if "--" in words else len(words)
    pairs = zip(["", *words], words[:cut], strict=False)
    kept = [word for before, word in pairs if not flags & {before, word.partition("=")[0]}]
    return [*kept, *words[cut:]]


def redact_files(bundle: FileBundle, folder: Path) -> None:
    """Serve --config and checkpoints' manifests from redacted copies in `folder`."""
    for i, (place, file) in enumerate(bundle.files.items()):
        with contextlib.suppress(FileNotFoundError):  # `listing` reports it.
            if place == bundle.config:
                text = to_yaml(_redacted(read_yaml(file)))
            elif place in bundle.manifests and (manifest := _manifest_in(file)):
                # Those of release 0.1 hold a URL's password.
                text = json.dumps(manifest | {"settings": _redacted(manifest["settings"])})
            else:
                continue
            (copy := folder / f"redacted-{i}").write_bytes(text.encode())
            bundle.files[place] = copy


def _manifest_in(file: Path) -> dict[str, Any] | None:
    """None if it is another program's manifest.json, as a model's folder may have."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        manifest = json.loads(file.read_bytes())
        return manifest if isinstance(manifest["settings"], dict) else None
    return None


def _redacted(settings: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: x for name, x in settings.items() if name not in ("code", "api_key")}
    return values | {
        name: masked_url(x) for name, x in values.items() if x and name.endswith("_url")
    }
