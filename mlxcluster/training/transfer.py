"""Sending a run folder's files from one rank to others, a piece at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from mlxcluster.collectives import Group
from mlxcluster.transport.mailbox import Message

PIECE_BYTES = 1 << 23
_TOPIC, _CALL = "files", "the copying of the run folder"


def tell(group: Group, ranks: Sequence[int], value: Any) -> None:
    group.send_message(Message(value, ()), ranks, _TOPIC, _CALL)


def hear(group: Group, source: int) -> Any:
    return group.recv_message(source, _TOPIC, None).about


def send(group: Group, ranks: Sequence[int], path: Path, start: int = 0) -> None:
    """The file from that byte on. One that is missing counts as empty."""
    if path.exists():
        with path.open("rb") as file:
            file.seek(start)
            while piece := file.read(PIECE_BYTES):
                group.send_message(Message(None, [piece]), ranks, _TOPIC, _CALL)
    tell(group, ranks, None)


def receive(group: Group, source: int, file: IO[bytes]) -> None:
    while parts := group.recv_message(source, _TOPIC, None).parts:
        file.write(parts[0])
