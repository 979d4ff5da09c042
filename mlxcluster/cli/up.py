"""`mlxcluster up`: run the queue, and a worker for it."""

import contextlib
import os
import secrets
import shlex
import socket
import time
from dataclasses import dataclass

from mlxcluster import units
from mlxcluster.cluster import pairing
from mlxcluster.cluster.discovery.mdns import QUEUE, Announcer, Cluster
from mlxcluster.cluster.launch.awake import staying_awake
from mlxcluster.cluster.launch.join_server import PORTS, addresses_to_show
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError
from mlxcluster.jobs import contact, identity, resources, state_folder
from mlxcluster.jobs.client import Client
from mlxcluster.jobs.queue.publishing import publishing
from mlxcluster.jobs.queue.server import Server
from mlxcluster.jobs.spec import WorkerSettings
from mlxcluster.settings import setting
from mlxcluster.tui.progress import harmless

PUBLISH_S = 0.5


@dataclass(frozen=True, kw_only=True)
class UpSettings(WorkerSettings):
    """The queue."""

    name: str | None = setting(
        None, "The name for join, dashboard and stop. By default this machine's.", metavar="NAME"
    )
    port: int | None = setting(
        None,
        "By default the one that it had last, or the first free from 47470.",
        at_least=1,
        at_most=65535,
    )
    code: str | None = setting(
        None,
        "The token, which is a pairing code. By default MLXCLUSTER_CODE, or else a new one.",
        metavar="CODE",
        aliases=("--token",),
    )


def run(settings: UpSettings, session: Session) -> None:
    host, given = socket.gethostname(), settings.code or os.environ.get(contact.CODE)
    name, run_id, began = settings.name or host.split(".")[0], secrets.token_hex(6), time.time()
    pairing.plain_code(code := given or pairing.new_code())
    offer, port_file = resources.detect().limited(settings), state_folder() / "port"
    ports = [settings.port] if settings.port else list(PORTS)
    with contextlib.suppress(OSError, ValueError):  # Its workers will reconnect to the old port.
        ports = ports if settings.port else [int(port_file.read_text("utf-8")), *ports]
    _retire_the_private_queue()
    with Server(name, code, offer, ports=ports, loopback_only=False) as server, staying_awake():
        port_file.write_text(str(port := server.contact.port), "utf-8")
        join_line = _invite(name, port, "TOKEN" if given else code, offer)

        def describe() -> Cluster:
            nodes = len(server.scheduler.pool.members)
            return Cluster(name, host, nodes, 0, began, port, state=QUEUE, run=run_id)

        with (
            contextlib.closing(Announcer(describe)),
            publishing(server, run_id, join_line) as publish,
        ):
            while not server.is_asked_to_stop:
                publish()
                time.sleep(PUBLISH_S)


def _retire_the_private_queue() -> None:
    if not (running := contact.noted(contact.HERE)) or not running.is_private:
        return
    with contextlib.closing(Client("auto", running)) as client:
        if jobs := client.ask("retire"):
            raise InputError(
                f"Job {jobs[0]} was submitted with no queue, and has not ended. Wait for it, or "
                f"run: mlxcluster job cancel {jobs[0]}"
            )


def _invite(name: str, port: int, token: str, offer: resources.Resources) -> str:
    """Print how to join. Returns the command that works on any network."""
    (address, *others), fingerprint = addresses_to_show(port), identity.own_fingerprint()
    by_address = (
        f"mlxcluster join {shlex.quote(address)} --token {token} --fingerprint {fingerprint}"
    )
    has = [units.count(offer.cores, "core"), units.size(offer.memory_bytes), offer.accelerators()]
    lines = [
        f"The queue {name} is up. This machine offers {', '.join(has).removesuffix(', -')}.",
        "",
        "To add a worker, run there:",
        f"    mlxcluster join {'' if ':' in name else shlex.quote(name) + ' '}--token {token}",
        "or, on a network without multicast:",
        f"    {by_address}",
        "",
        "This machine and its workers can submit as they are. Point any other at it with:",
        f"    export {contact.ADDRESS}={shlex.quote(address)} {contact.CODE}={token} "
        f"{contact.FINGERPRINT}={fingerprint}",
        "or, in Python:",
        f'    mlxcluster.connect("{address}", token="{token}", fingerprint="{fingerprint}")',
        "",
        *["TOKEN is the one that you set."] * (token == "TOKEN"),
        *[f"It also answers at {', '.join(others)}."] * bool(others),
    ]
    print(harmless("\n".join(lines)), flush=True)
    return by_address


COMMAND = Command("Keep a queue of jobs on this machine, and work for it.", UpSettings, run)
