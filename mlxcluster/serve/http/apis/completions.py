"""OpenAI's /v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from mlxcluster.lm import Tokenizer
from mlxcluster.serve.http.apis.choices import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    ChoicesBody,
    answer,
    spelled,
)
from mlxcluster.serve.http.bodies import Text, listed
from mlxcluster.serve.http.reply import Completions, Delta
from mlxcluster.serve.http.service import Service


def _prompts(raw: Any) -> Any:
    is_tokens = isinstance(raw, list) and raw and isinstance(raw[0], int)
    return [raw] if is_tokens else listed(raw)


class _TextBody(ChoicesBody):
    prompt: Annotated[
        list[Text | Annotated[list[int], Field(fail_fast=True)]],
        Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True),
        BeforeValidator(_prompts),
    ]
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def prepare_text(body: _TextBody) -> tuple[_TextBody, Completions]:
        prompts = [service.encode_text(p) if isinstance(p, str) else p for p in body.prompt]
        return body, service.completions(
            prompts, body, each=body.n, logprobs=body.logprobs, continues=True
        )

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body, completions = await service.prepare(request, _TextBody, prepare_text)
        form = _TextForm(service.tokenizer, body.logprobs is not None)
        return await answer(service, request, completions, body, form)

    return router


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
            return spelled(self._tokenizer.token_bytes(token))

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
