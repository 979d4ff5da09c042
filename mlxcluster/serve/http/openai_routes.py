"""OpenAI's API: chat completions, completions and models."""

import functools
import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Protocol

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from mlxcluster.lm import Tokenizer
from mlxcluster.serve.http.bodies import Body, Message, Options, Text, listed
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.reply import Completions, Delta, Reply, event_stream
from mlxcluster.serve.http.service import Service

MAX_LOGPROBS, MAX_CHOICES = 20, 128
# To ignore these would give an answer to another question. Each has its harmless values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
}


class _StreamOptions(Body):
    include_usage: bool = False


class _Common(Options):
    model_config = ConfigDict(extra="allow")

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


class _ChatBody(_Common):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


def _prompts(raw: Any) -> Any:
    is_tokens = isinstance(raw, list) and raw and isinstance(raw[0], int)
    return [raw] if is_tokens else listed(raw)


class _TextBody(_Common):
    prompt: Annotated[
        list[Text | Annotated[list[int], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(_prompts),
    ]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)


def routes(service: Service) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    def about(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "mlxcluster"}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [about(name) for name in service.served.names]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name not in service.served.names:
            message = f"There is no model {name!r} here. See /v1/models."
            raise Refusal(404, message, param="model", code="model_not_found")
        return about(name)

    def prepare_chat(body: _ChatBody) -> tuple[_ChatBody, Completions]:
        _check_supported(body)
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        prompt = service.encode_chat([message.plain() for message in body.messages])
        logprobs = body.top_logprobs if body.logprobs else None
        return body, service.completions([prompt], body, each=body.n, logprobs=logprobs)

    def prepare_text(body: _TextBody) -> tuple[_TextBody, Completions]:
        _check_supported(body)
        prompts = [service.encode_text(p) if isinstance(p, str) else p for p in body.prompt]
        return body, service.completions(
            prompts, body, each=body.n, logprobs=body.logprobs, continues=True
        )

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body, completions = await service.prepare(request, _ChatBody, prepare_chat)
        form = _ChatForm(service.tokenizer, body.logprobs)
        return await _answer(service, request, completions, body, form)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body, completions = await service.prepare(request, _TextBody, prepare_text)
        form = _TextForm(service.tokenizer, body.logprobs is not None)
        return await _answer(service, request, completions, body, form)

    return router


def error_body(refusal: Refusal) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    usual = "invalid_request_error" if refusal.status < 500 else "server_error"
    details = {"type": kinds.get(refusal.status, usual), "param": refusal.param}
    return {"error": {"message": str(refusal), **details, "code": refusal.code}}


def _check_supported(body: _Common) -> None:
    for name, value in (body.model_extra or {}).items():
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
            message = f"This server does not support {name}."
            raise Refusal(400, message, param=name, code="unsupported_parameter")


class _Form(Protocol):
    """What differs between the two kinds of completion."""

    id_prefix: str
    whole: str
    chunk: str

    def choice(self, index: int, deltas: Sequence[Delta], streamed: bool) -> dict[str, Any]: ...


class _ChatForm:
    id_prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._tokenizer, self._with_logprobs = tokenizer, with_logprobs
        self._begun: set[int] = set()

    def choice(self, index: int, deltas: Sequence[Delta], streamed: bool) -> dict[str, Any]:
        message = {} if index in self._begun else {"role": "assistant"}
        message["content"] = "".join(delta.text for delta in deltas)
        self._begun.add(index)
        logprobs = {"content": self._logprobs(deltas)} if self._with_logprobs else None
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _logprobs(self, deltas: Sequence[Delta]) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            raw = self._tokenizer.token_bytes(token)
            return {"token": _spelled(raw), "logprob": logprob, "bytes": list(raw)}

        return [
            entry(t.token, t.logprob) | {"top_logprobs": [entry(*other) for other in t.likeliest]}
            for t in (delta.token for delta in deltas if delta.token.finish != "stop")
        ]


class _TextForm:
    id_prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._tokenizer, self._with_logprobs = tokenizer, with_logprobs
        self._chars: dict[int, int] = {}

    def choice(self, index: int, deltas: Sequence[Delta], streamed: bool) -> dict[str, Any]:
        logprobs = self._logprobs(index, deltas) if self._with_logprobs else None
        return {"text": "".join(delta.text for delta in deltas), "logprobs": logprobs}

    def _logprobs(self, index: int, deltas: Sequence[Delta]) -> dict[str, list[Any]]:
        def name(token: int) -> str:
            return _spelled(self._tokenizer.token_bytes(token))

        tokens, offsets = [d.token for d in deltas if d.token.finish != "stop"], []
        for token in tokens:
            offsets.append(self._chars.get(index, 0))
            raw = self._tokenizer.token_bytes(token.token)
            self._chars[index] = offsets[-1] + sum(byte & 0xC0 != 0x80 for byte in raw)
        return {
            "tokens": [name(token.token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{name(other): x for other, x in token.likeliest} for token in tokens],
            "text_offset": offsets,
        }


def _spelled(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")


async def _answer(
    service: Service, request: Request, completions: Completions, body: _Common, form: _Form
) -> Response:
    reply = service.begin(request, completions)
    head = {
        "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
        "object": form.chunk if body.stream else form.whole,
        "created": int(time.time()),
        "model": reply.model,
    }

    def choice(index: int, deltas: Sequence[Delta]) -> dict[str, Any]:
        content = form.choice(index, deltas, body.stream)
        return {"index": index, **content, "finish_reason": deltas[-1].finish}

    async def chunks() -> AsyncIterator[Any]:
        try:
            async for delta in reply:
                yield {**head, "choices": [choice(delta.choice, [delta])]}
        except Refusal as refusal:
            yield error_body(refusal)
        else:
            if body.stream_options.include_usage:
                yield {**head, "choices": [], "usage": _usage(reply)}
        yield "[DONE]"

    def whole() -> str:
        """With log-probabilities it can be huge, and no other thread runs during a `dumps`."""
        dumps = functools.partial(json.dumps, ensure_ascii=False)
        choices = (dumps(choice(i, each.deltas)) for i, each in enumerate(reply.choices))
        rest = dumps({**head, "usage": _usage(reply)}).removesuffix("}")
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
    }
