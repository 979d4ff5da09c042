"""The queue's client. Every request is idempotent, so it can be retried."""

import contextlib
import json
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from mlxcluster.cluster.shipping import transfer
from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.jobs import contact, outputs, wire
from mlxcluster.jobs.contact import Contact, NoAnswer
from mlxcluster.jobs.spec import Spec
from mlxcluster.jobs.wire import Message
from mlxcluster.transport.link import Link

log = logging.getLogger(__name__)

T = TypeVar("T")

# How long to retry a queue that has gone: for a request, and for a job that it has accepted.
BRIEFLY_S, PATIENTLY_S = 5.0, 600.0

_connected: list[Contact] = []


def connect(
    address: str | None = None, *, token: str | None = None, fingerprint: str | None = None
) -> None:
    """Send this process's jobs to the queue at HOST:PORT or of that name, or the one nearby.

    The token is needed once, to pair. With a fingerprint, no other machine is accepted.
    """
    found = contact.at(address, token, fingerprint)
    found.call().close()
    _connected[:] = [found]


def pointed_at() -> Contact | None:
    return _connected[0] if _connected else None


class Client:
    def __init__(self, target: str = "auto", given: Contact | None = None) -> None:
        self._contact = contact.find(target, given or pointed_at())
        self._link: Link | None = None
        self._has_answered = False
        self._lock = threading.RLock()

    def clone(self) -> "Client":
        """For the same queue, with a connection of its own."""
        clone = Client("auto", self._contact)
        clone._has_answered = self._has_answered
        return clone

    @property
    def is_private(self) -> bool:
        return self._contact.is_private

    def close(self) -> None:
        if link := self._link:
            self._link = None
            link.close()

    def ask(self, request: str, **details: Any) -> Any:
        return self._with_retries(lambda link: exchange(link, request, details)[0])["answer"]

    def submit(
        self, spec: Spec, bundle: FileBundle, calls: Sequence[bytes] = (), session: str = ""
    ) -> int:
        """The job's id. `session` is for following several jobs at once."""
        details = {
            "key": secrets.token_hex(16),
            "session": session,
            "sender": socket.gethostname(),
            "spec": asdict(spec),
            "sizes": [len(call) for call in calls],
        }

        def attempt(link: Link) -> int:
            exchange(link, "check", {"spec": details["spec"]})  # Before any file is read.
            offer = details | {"listing": bundle.listing()}
            return exchange(link, "submit", offer, b"".join(calls), bundle)[0]["answer"]

        return self._with_retries(attempt)

    def records(self, after: int, *, wait: bool = False, **whose: Any) -> list[Message]:
        """What has happened to a `job` or a `session`'s jobs since the record `after`."""
        details = {"after": after, "wait": wait, **whose}
        reply, data = self._with_retries(
            lambda link: exchange(link, "records", details), PATIENTLY_S if wait else BRIEFLY_S
        )
        found = reply["answer"]
        parts = wire.split(data, [record.pop("size") for record in found])
        return [record | {"data": part} for record, part in zip(found, parts, strict=True)]

    def follow(self, job: int, *, to_the_end: bool, **only: Any) -> Iterator[Message]:
        after = 0
        while (found := self.records(after, wait=to_the_end, job=job, **only)) or to_the_end:
            for record in found:
                after = record["id"]
                yield record
                if record["kind"] == "end":
                    return

    def fetch(self, job: int, folder: Path, say: Callable[[str], None]) -> list[Path]:
        """Download the job's outputs/ into `folder`, even if some of them are unavailable."""
        details = {"job": job, "home": f"{socket.gethostname()}:{folder.absolute()}"}

        def attempt(link: Link) -> list[Path]:
            reply, listing = exchange(link, "outputs", details)
            brought = outputs.download_into(link, json.loads(listing), folder, reply["answer"], say)
            wire.send(link, {})  # Acknowledge, so that a worker may delete its copy.
            wire.receive(link, wire.ANSWER_S)
            if missing := reply["answer"]["missing"]:
                raise ClusterError(
                    "\n".join(missing + [f"The rest is in {folder}."] * bool(brought))
                )
            return brought

        return self._with_retries(attempt)

    def _with_retries(self, work: Callable[[Link], T], patience_s: float = BRIEFLY_S) -> T:
        lost_at, is_told = None, False
        while True:
            with self._lock:
                try:
                    self._link = self._link or self._contact.call()
                    self._has_answered = True
                    return work(self._link)
                except BaseException as error:
                    self.close()  # It may be in the middle of a message.
                    if not isinstance(error, (NoAnswer, *wire.LOST)):
                        raise
                    problem = error
            lost_at = lost_at or time.monotonic()
            gone_s, is_new = time.monotonic() - lost_at, not self._has_answered
            if gone_s > patience_s or (is_new and not self._contact.is_private):
                if isinstance(problem, NoAnswer):
                    raise problem
                raise NoAnswer(f"The connection to the queue at {self._contact} broke: {problem}.")
            if gone_s > 1 and patience_s > BRIEFLY_S and not is_told:
                log.warning(f"The queue at {self._contact} has gone. Waiting for it to come back.")
                is_told = True
            time.sleep(min(0.5, gone_s + 0.02))
            self._look_again()

    def _look_again(self) -> None:
        """Find the queue again: a private one ends when idle, and a local one may change port."""
        if self._contact.is_private:
            self._contact = contact.find("local")
        elif self._contact.is_here and (now := contact.noted(contact.HERE)):
            self._contact = self._contact if now.is_private else now


def exchange(
    link: Link, request: str, details: Message, data: bytes = b"", bundle: FileBundle | None = None
) -> tuple[Message, bytes]:
    """One request and its reply. With a `bundle`, the queue first asks for the files it lacks."""
    wire.send(link, {"request": request, **details}, data)
    if bundle:
        reply, data = transfer.serve(link, bundle.files, wire.ANSWER_S), b""
    else:
        reply, data = wire.receive(link, wire.SILENCE_S if request == "records" else wire.ANSWER_S)
    if "error" in reply:
        raise (InputError if reply["exit_code"] == 2 else ClusterError)(reply["error"])
    return reply, data


@contextlib.contextmanager
def cancelling(client: Client, job: int) -> Iterator[None]:
    """Cancel the job if the caller is interrupted."""
    try:
        yield
    except (KeyboardInterrupt, BrokenPipeError):
        with contextlib.suppress(ClusterError):
            client.ask("cancel", job=job)
        raise
