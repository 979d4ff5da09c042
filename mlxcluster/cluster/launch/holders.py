"""Files that a node of a job fetches only once it needs them, from any node that holds them.

It asks the node that it joined through, and then the others that announce the job. Those may not
have paired with it, so all use the job's file key, which a node is given only after pairing.
"""

import contextlib
import json
import time
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlxcluster import disk
from mlxcluster.cluster import pairing
from mlxcluster.cluster.discovery.mdns import Browser, Endpoint, printable
from mlxcluster.cluster.launch.dialing import first_to_answer
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.cluster.shipping import transfer
from mlxcluster.cluster.shipping.progress import Download
from mlxcluster.errors import ClusterError, FileUnavailable
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import Link

# In the first node's job folder, so that it finds its own files again if it leaves and rejoins.
ORIGINALS = "originals.json"
BROWSE_S = 3.0


def note_originals(job_folder: Path, files: Mapping[str, Path]) -> None:
    """`files` are by their hashes."""
    if files:
        disk.write_json(job_folder / ORIGINALS, {x: str(files[x].absolute()) for x in files})


def send(link: Link, job: Mapping[str, Any], job_folder: Path) -> None:
    """Answer one request."""
    digest = link.receive_object(1024, transfer.TIMEOUT_S).get("hash")
    is_ours = digest in job["on_demand"].values()
    path = next(_held(job_folder, str(digest)), None) if is_ours else None
    link.send_object({"has": bool(path)}, transfer.TIMEOUT_S)
    if path:
        transfer.serve(link, {str(digest): path})


def fetch(path: Path, digest: str, size: int) -> None:
    """For a rank: put the file of that hash at `path`."""
    spec = LaunchSpec.take()
    if not (spec and spec.holders and spec.job_folder):
        raise FileUnavailable(
            f"{path} was never sent to this machine. Copy it from the one that started the job."
        )
    for held in _held(Path(spec.job_folder), digest):
        if transfer.is_intact(held, digest):
            return transfer.lay_out(held, path)
    cached, problems = transfer.cache_folder() / digest, []
    transfer.check_room(path.parent, size)
    with contextlib.closing(_endpoints(spec.holders)) as endpoints:
        for endpoint in endpoints:
            try:
                _fetch_from(endpoint, spec.holders["key"], path.name, cached, size)
                return transfer.lay_out(cached, path)
            except transfer.CannotStore:
                raise
            except (OSError, FrameError, ClusterError) as error:
                problems.append(f"{endpoint.addresses[0]}: {str(error).partition('. ')[0]}")
    raise FileUnavailable(
        f"This node needs the model's {path.name}, and no node that it reaches has it "
        f"({problems[0].rstrip('.')}). Bring back the node that started the job."
    )


def _held(job_folder: Path, digest: str) -> Iterator[Path]:
    paths = [transfer.cache_folder() / digest]
    with contextlib.suppress(FileNotFoundError, KeyError):
        paths.insert(0, Path(json.loads((job_folder / ORIGINALS).read_bytes())[digest]))
    return filter(Path.is_file, paths)


def _endpoints(holders: Mapping[str, Any]) -> Generator[Endpoint, None, None]:
    yield Endpoint((holders["address"],), holders["port"])
    asked: set[Endpoint] = set()
    with contextlib.closing(Browser()) as browser:
        deadline = time.monotonic() + BROWSE_S
        while True:
            runs = [cluster for cluster in browser.clusters() if cluster.run == holders["run"]]
            new = [x for cluster in runs for x in browser.endpoints(cluster) if x not in asked]
            if not new and time.monotonic() > deadline:
                return
            asked.update(new)
            yield from new
            time.sleep(0.1)


def _fetch_from(endpoint: Endpoint, key: str, name: str, cached: Path, size: int) -> None:
    with first_to_answer(*endpoint) as sock:
        link, host, _ = pairing.initiate(sock, None, file_key=key)
        link.send_object({"hash": cached.name}, transfer.TIMEOUT_S)
        if not link.receive_object(1024, transfer.TIMEOUT_S).get("has"):
            raise ClusterError("it does not hold the file")
        with Download(name, printable(host)) as download:
            transfer.fetch_file(link, cached.name, cached.name, size, cached, download.advance_to)
