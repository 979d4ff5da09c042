"""What /v1/responses and /v1/messages share: a reply is a list of parts, streamed in turn."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, Literal, TypeAlias

from mlxcluster.lm.replies import Piece
from mlxcluster.serve.http.reply import Reply

# Agents give up on a stream that is silent for minutes, as it is while a long prompt is read.
PING_EVERY_S = 10.0

Event: TypeAlias = dict[str, Any]
Step: TypeAlias = Literal["start", "delta", "stop", "ping"]


async def steps(reply: Reply) -> AsyncIterator[tuple[Step, Piece]]:
    """A part starts with no text, grows by deltas, and stops with all of its text."""
    part: list[Piece] = []
    deltas = aiter(reply)
    while True:
        waiting = asyncio.ensure_future(anext(deltas, None))
        try:
            while not (await asyncio.wait([waiting], timeout=PING_EVERY_S))[0]:
                yield "ping", Piece("content", "")
        finally:
            waiting.cancel()
        if not (delta := waiting.result()):
            break
        for piece in delta.pieces:
            if part and (piece.kind, piece.call) != (part[0].kind, part[0].call):
                yield "stop", _joined(part)
                part = []
            if not part:
                yield "start", piece._replace(text="")
            part.append(piece)
            yield "delta", piece
    if part:
        yield "stop", _joined(part)


def _joined(part: list[Piece]) -> Piece:
    return part[0]._replace(text="".join(piece.text for piece in part))
