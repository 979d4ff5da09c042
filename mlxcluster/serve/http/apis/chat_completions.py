"""OpenAI's /v1/chat/completions."""

from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from mlxcluster.lm import Tokenizer
from mlxcluster.serve.http.apis.choices import (
    MAX_LOGPROBS,
    ChoicesBody,
    answer,
    check_supported,
    spelled,
)
from mlxcluster.serve.http.bodies import Message
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.reply import Completions, Delta
from mlxcluster.serve.http.service import Service


class _ChatBody(ChoicesBody):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(
        None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def prepare_chat(body: _ChatBody) -> tuple[_ChatBody, Completions]:
        check_supported(body)
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        prompt = service.encode_chat([message.plain() for message in body.messages])
        logprobs = body.top_logprobs if body.logprobs else None
        return body, service.completions([prompt], body, each=body.n, logprobs=logprobs)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body, completions = await service.prepare(request, _ChatBody, prepare_chat)
        form = _ChatForm(service.tokenizer, body.logprobs)
        return await answer(service, request, completions, body, form)

    return router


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
            return {"token": spelled(raw), "logprob": logprob, "bytes": list(raw)}

        return [
            entry(t.token, t.logprob) | {"top_logprobs": [entry(*other) for other in t.likeliest]}
            for t in (delta.token for delta in deltas if delta.token.finish != "stop")
        ]
