"""What OpenAI's two kinds of completion share: a list of choices, whole or in chunks."""

import asyncio
import functools
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, Protocol

from fastapi import Request, Response
from pydantic import Field

from mlxcluster.inference.json_schema import ANY_OBJECT
from mlxcluster.serve.http.bodies import Body, Options
from mlxcluster.serve.http.refusal import Refusal, openai_error
from mlxcluster.serve.http.reply import Completions, Delta, Reply, event_stream
from mlxcluster.serve.http.service import Service

MAX_LOGPROBS, MAX_CHOICES = 20, 128


class _StreamOptions(Body):
    include_usage: bool = False


class _Schema(Body):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")  # As llama.cpp takes it.

    def wanted(self) -> dict[str, Any] | None:
        schema = self.json_schema.schema_ if self.json_schema else self.schema_
        if self.type == "json_schema" and schema is None:
            raise Refusal(400, "response_format needs a json_schema.", param="response_format")
        if self.type == "text":
            return None
        return ANY_OBJECT if schema is None else schema


class ChoicesBody(Options):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: ResponseFormat = ResponseFormat()


class Form(Protocol):
    """What differs between the two kinds of completion."""

    id_prefix: str
    whole: str
    chunk: str

    def choice(self, index: int, deltas: Sequence[Delta], streamed: bool) -> dict[str, Any]: ...


def spelled(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


async def answer(
    service: Service, request: Request, completions: Completions, body: ChoicesBody, form: Form
) -> Response:
    reply = service.begin(request, completions)
    known = {
        "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
        "object": form.chunk if body.stream else form.whole,
        "created": int(time.time()),
        "model": reply.model,
    }

    def head() -> dict[str, Any]:
        return {**known, "system_fingerprint": reply.checkpoint}

    def choice(index: int, deltas: Sequence[Delta]) -> dict[str, Any]:
        content = form.choice(index, deltas, body.stream)
        return {"index": index, "finish_reason": deltas[-1].finish, **content}

    async def chunks() -> AsyncIterator[Any]:
        try:
            async for delta in reply:
                if delta.token.prompt_scores:  # As many as the client chooses.
                    part = await asyncio.to_thread(choice, delta.choice, [delta])
                else:
                    part = choice(delta.choice, [delta])
                yield {**head(), "choices": [part]}
        except Refusal as refusal:
            yield openai_error(refusal)
        else:
            if body.stream_options.include_usage:
                yield {**head(), "choices": [], "usage": _usage(reply)}
        yield "[DONE]"

    def whole() -> str:
        """With log-probabilities it can be huge, and no other thread runs during a `dumps`."""
        dumps = functools.partial(json.dumps, ensure_ascii=False)
        choices = (dumps(choice(i, each.deltas)) for i, each in enumerate(reply.choices))
        rest = dumps({**head(), "usage": _usage(reply)}).removesuffix("}")
        return f'{rest}, "choices": [{", ".join(choices)}]}}'

    if body.stream:
        return event_stream(chunks())
    await reply.wait()
    return Response(await service.off_loop(request, whole), media_type="application/json")


def _usage(reply: Reply) -> dict[str, Any]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }
