"""The shared secret that authenticates ranks which a foreign launcher started."""

import functools
import hashlib
import json
import logging
import os
import secrets
from pathlib import Path
from typing import NamedTuple

import platformdirs
from filelock import FileLock

from mlxcluster.errors import InputError
from mlxcluster.paths import expanded

log = logging.getLogger(__name__)

FORMAT = 1
SHORT_TOKEN = 16
HOW_TO_SHARE = (
    "Set MLXCLUSTER_TOKEN to the same random text on every rank (openssl rand -hex 16 makes one), "
    "or point MLXCLUSTER_HOME at a folder that they share."
)


class Secret(NamedTuple):
    value: bytes
    # Made just now, so no other machine has it unless the folder is shared.
    is_new: bool = False


def home() -> Path:
    given = os.environ.get("MLXCLUSTER_HOME")
    return expanded(given) if given else platformdirs.user_state_path("mlxcluster")


def shared_secret() -> Secret:
    if token := os.environ.get("MLXCLUSTER_TOKEN", "").strip():
        return Secret(_stretch(token))
    return home_key()


def home_key() -> Secret:
    path = home() / "key.json"
    try:
        is_new = not path.exists() and _create(path)
        stored = json.loads(path.read_text(encoding="utf-8-sig"))
        if stored["format"] > FORMAT:
            raise InputError(f"{path} is from a newer mlxcluster. Upgrade this one.")
        if len(key := bytes.fromhex(stored["key"])) < 16:
            raise ValueError
    except OSError as error:
        raise InputError(f"Cannot use the key {path}: {error.strerror}. {HOW_TO_SHARE}") from error
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Copy it again, or delete it for a new one.") from None
    return Secret(key, is_new)


def write_private(path: Path, value: object) -> None:
    draft = path.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    draft.write_text(json.dumps(value, indent=2), "utf-8")
    draft.replace(path)


def _create(path: Path) -> bool:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock"), timeout=30):
        if path.exists():
            return False
        write_private(path, {"format": FORMAT, "key": secrets.token_hex(32)})
    return True


@functools.cache
def _stretch(token: str) -> bytes:
    """Key stretching, since an eavesdropper can test guesses of the token offline."""
    if len(token) < SHORT_TOKEN:
        log.warning(f"MLXCLUSTER_TOKEN can be guessed. Make it {SHORT_TOKEN} characters or more.")
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(token), b"mlxcluster token", 300_000)
