"""The machines that this one has paired with, and the key that it shares with each."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from mlxcluster.cluster import keys
from mlxcluster.errors import InputError

FORMAT = 1


@dataclass(frozen=True)
class Peer:
    node: str  # Its id. Names may clash.
    host: str
    key: str
    paired_at: float

    @property
    def key_id(self) -> str:
        return hashlib.sha256(f"key id {self.key}".encode()).hexdigest()[:16]


def this_node() -> Peer:
    """Processes that share a state folder count as paired, by the key in it."""
    key = keys.home_key().value.hex()
    return Peer(hashlib.sha256(f"node id {key}".encode()).hexdigest()[:12], "", key, 0.0)


def known() -> list[Peer]:
    try:
        stored = json.loads(_path().read_text(encoding="utf-8-sig"))
        if stored["format"] > FORMAT:
            raise InputError(f"{_path()} is from a newer mlxcluster. Upgrade this one.")
        return [Peer(p["node"], p["host"], p["key"], p["paired_at"]) for p in stored["peers"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{_path()} cannot be read. Delete it, and pair again.") from None


def remember(node: str, host: str, key: str) -> None:
    """Older keys of that id stay, since they may be those of a clone of its state folder."""
    with _editing() as peers:
        peers.append(Peer(node, host, key, time.time()))


def forget(nodes: set[str]) -> None:
    with _editing() as peers:
        peers[:] = [peer for peer in peers if peer.node not in nodes]


@contextlib.contextmanager
def _editing() -> Iterator[list[Peer]]:
    with FileLock(_path().with_suffix(".lock"), timeout=30):
        yield (peers := known())
        keys.write_private(_path(), {"format": FORMAT, "peers": [asdict(p) for p in peers]})


def _path() -> Path:
    return keys.home() / "peers.json"
