"""Attaching to a running command: its output is shown here, and its exit code becomes ours."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from mlxcluster.errors import ClusterError
from mlxcluster.jobs.client import Client, cancelling
from mlxcluster.jobs.spec import SUCCEEDED
from mlxcluster.jobs.wire import Message

MAX_LINE_BYTES = 1 << 16


def attend(
    client: Client, job: int, nodes: int, out: Path, say: Callable[[str], None]
) -> tuple[Message, list[Path]]:
    """Follow a job to its end. Returns the end record and the files that came back."""
    with cancelling(client, job):
        end = show(client.follow(job, to_the_end=True), nodes, say)
    assert end
    try:
        return end, client.fetch(job, out, say)
    except ClusterError as error:
        if end["state"] == SUCCEEDED:
            raise
        say(str(error))  # The job's own failure comes first.
        return end, []


def show(records: Iterable[Message], nodes: int, say: Callable[[str], None]) -> Message | None:
    """Pass the output on unchanged. That of several nodes is mixed by whole lines."""
    unfinished, end = defaultdict[tuple[int, int], bytes](bytes), None
    for record in records:
        if record["kind"] == "output":
            key = record["node"], record["stream"]
            data = unfinished[key] + record["data"]
            cut = max(map(data.rfind, (b"\n", b"\r"))) + 1
            if nodes == 1 or len(data) - cut > MAX_LINE_BYTES:
                cut = len(data)
            unfinished[key] = data[cut:]
            write(record["stream"], data[:cut])
        elif record["kind"] == "event" and record["is_notable"]:
            say(record["text"])
        elif record["kind"] == "end":
            end = record
    for (_, stream), rest in unfinished.items():
        write(stream, rest + b"\n" if rest else b"")
    return end


def write(descriptor: int, data: bytes) -> None:
    stream = sys.stdout if descriptor == 1 else sys.stderr
    stream.flush()
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:  # A notebook's.
        stream.write(data.decode(errors="replace"))
    stream.flush()


def raise_unless_succeeded(end: Message) -> None:
    if end["state"] != SUCCEEDED:
        error = ClusterError(f"Job {end['job']} {end['reason']}")
        error.exit_code = end["exit_code"]
        raise error
