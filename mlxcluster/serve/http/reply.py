"""`Reply`: the completions of one request, as they are written."""

import asyncio
import functools
import json
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastapi.responses import Response, StreamingResponse

from mlxcluster.inference.requests import NO_TOKEN, Request, Token
from mlxcluster.lm.replies import Piece, text_of
from mlxcluster.serve.http.clients import Client
from mlxcluster.serve.http.dispatcher import Dispatcher, InFlight
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.transcript import Transcript


class Delta(NamedTuple):
    """What one token adds to a choice."""

    choice: int
    text: str
    token: Token
    finish: str | None
    pieces: Sequence[Piece] = ()  # `text` is the content among them.

    @property
    def reasoning(self) -> str:
        return text_of(self.pieces, "reasoning")


@dataclass
class Choice:
    transcript: Transcript
    deltas: list[Delta] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for delta in self.deltas for piece in delta.pieces]


class Completions(NamedTuple):
    """What a request asks for, ready to be begun."""

    requests: Sequence[Request]
    transcripts: Sequence[Transcript]
    model: str
    prompt_tokens: int


class Reply:
    def __init__(self, dispatcher: Dispatcher, client: Client, completions: Completions) -> None:
        requests, transcripts, self.model, self.prompt_tokens = completions
        self.choices = [Choice(transcript) for transcript in transcripts]
        self.began_at = self.first_at = self.last_at = time.perf_counter()
        self._dispatcher = dispatcher
        self._news: asyncio.Queue[Delta | Refusal] = asyncio.Queue()
        self._in_flight = [
            InFlight(
                request._replace(client=client.id, scope=client.scope),
                functools.partial(self._hear, i),
                self.model,
            )
            for i, request in enumerate(requests)
        ]
        self._first = self._in_flight[0]
        dispatcher.submit(self._in_flight)

    @property
    def checkpoint(self) -> str | None:
        """The one that answers, which is known by the first token."""
        return self._first.version.checkpoint if self._first.version else None

    @property
    def completion_tokens(self) -> int:
        written = (choice.deltas for choice in self.choices if choice.deltas)
        return sum(len(deltas) for deltas in written if deltas[0].token.token != NO_TOKEN)

    @property
    def reasoning_tokens(self) -> int:
        """Each choice's, up to the last that added to its reasoning."""
        return sum(
            max((i for i, delta in enumerate(choice.deltas, 1) if delta.reasoning), default=0)
            for choice in self.choices
        )

    @property
    def cached_tokens(self) -> int:
        cached = sum(c.deltas[0].token.cached_tokens for c in self.choices if c.deltas)
        return min(cached, self.prompt_tokens)

    async def __aiter__(self) -> AsyncIterator[Delta]:
        unfinished = len(self.choices)
        while unfinished:
            if isinstance(news := await self._news.get(), Refusal):
                raise news
            unfinished -= news.finish is not None
            yield news
            if not self._news.empty():  # A client that has fallen behind catches up in turns.
                await asyncio.sleep(0)

    async def wait(self) -> None:
        async for _ in self:
            pass

    def close(self) -> None:
        for in_flight in self._in_flight:
            self._dispatcher.cancel(in_flight)
        self._in_flight = []
        self._news.put_nowait(Refusal(499, "The client has left."))

    def _hear(self, index: int, token: Token | Refusal) -> None:
        """At once, so that a client which reads slowly still frees its slot at a stop string."""
        if isinstance(token, Refusal):
            self._news.put_nowait(token)
            return
        self.last_at = time.perf_counter()
        if not self.completion_tokens:
            self.first_at = self.last_at
        choice, finish = self.choices[index], token.finish
        is_text = finish != "stop" and token.token != NO_TOKEN
        pieces = choice.transcript.add(token.token if is_text else None, is_last=bool(finish))
        if choice.transcript.stopped:
            self._dispatcher.cancel(self._in_flight[index])
            finish = "stop"
        choice.deltas.append(Delta(index, text_of(pieces, "content"), token, finish, pieces))
        self._news.put_nowait(choice.deltas[-1])


def json_response(body: Any) -> Response:
    """In ASCII, since what is echoed of a request may hold half of a surrogate pair."""
    return Response(json.dumps(body), media_type="application/json")


def event_stream(events: AsyncIterator[Any], *, named: bool = False) -> StreamingResponse:
    """Server-sent events: a string as it is, and anything else as JSON, `named` by its type."""

    def line(event: Any) -> str:
        name = f"event: {event['type']}\n" if named else ""
        return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"

    lines = (line(event) async for event in events)
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines, media_type="text/event-stream", headers=unbuffered)
