"""OpenAI's /v1/completions."""

import functools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from mlxcluster.errors import InputError
from mlxcluster.inference.json_schema import json_grammar
from mlxcluster.inference.requests import NO_TOKEN
from mlxcluster.lm import Tokenizer
from mlxcluster.serve.http.apis.choices import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    ChoicesBody,
    answer,
    spelled,
)
from mlxcluster.serve.http.bodies import Text, listed
from mlxcluster.serve.http.refusal import Refusal, invalid_schema
from mlxcluster.serve.http.reply import Completions, Delta
from mlxcluster.serve.http.service import Service

MAX_PROMPT_SCORES = 1 << 20  # Some 30 MB of JSON, which a link between ranks still takes.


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
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False


class _Echo(NamedTuple):
    tokens: list[int]
    text: str


class _Entry(NamedTuple):
    """A prompt's first token has no score."""

    token: int
    logprob: float | None = None
    likeliest: Sequence[tuple[int, float]] = ()


def routes(service: Service) -> APIRouter:
    router, tokenizer = APIRouter(prefix="/v1"), service.tokenizer

    def prepare(body: _TextBody) -> tuple[_TextBody, Completions, list[_Echo]]:
        prompts = [service.encode_text(p) if isinstance(p, str) else p for p in body.prompt]
        _check_echo(body, sum(map(len, prompts)))
        completions = service.completions(
            prompts,
            body,
            each=body.n,
            logprobs=body.logprobs,
            continues=True,
            scores_prompts=body.echo and body.logprobs is not None,
            grammar=_grammar(body),
        )
        echoes = []
        if body.echo:
            for given, tokens in zip(body.prompt, prompts, strict=True):
                text = given if isinstance(given, str) else tokenizer.show(tokens)
                echoes += [_Echo(tokens, text)] * body.n
        return body, completions, echoes

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        body, completions, echoes = await service.prepare(request, _TextBody, prepare)
        form = _TextForm(tokenizer, body.logprobs is not None, echoes)
        return await answer(service, request, completions, body, form)

    return router


def _check_echo(body: _TextBody, prompt_tokens: int) -> None:
    if body.max_tokens == 0 and not body.echo:
        raise Refusal(400, "max_tokens can be 0 only with echo.", param="max_tokens")
    if body.echo and body.logprobs is not None:
        count = prompt_tokens * body.n * (1 + body.logprobs)
        if count > MAX_PROMPT_SCORES:
            message = (
                f"This asks for {count} log-probabilities of prompts, and the limit is "
                f"{MAX_PROMPT_SCORES}. Send fewer prompts at once, or lower logprobs."
            )
            raise Refusal(400, message, param="logprobs")


def _grammar(body: _TextBody) -> str:
    schema = body.response_format.wanted()
    try:
        return "" if schema is None else json_grammar(schema)
    except InputError as error:
        raise invalid_schema(error) from None


class _TextForm:
    id_prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool, echoes: list[_Echo]) -> None:
        self._bytes, self._with_logprobs = functools.cache(tokenizer.token_bytes), with_logprobs
        self._echoes = dict(enumerate(echoes))  # Until each is given, with its choice's first part.
        # lm-evaluation-harness cuts off the last token that it gets, even if that is an end token.
        self._shows_end = bool(echoes)
        self._chars: dict[int, int] = {}

    def choice(self, index: int, deltas: Sequence[Delta], streamed: bool) -> dict[str, Any]:
        echo = self._echoes.pop(index, _Echo([], ""))
        logprobs = None
        if self._with_logprobs:
            logprobs = self._logprobs(index, [*self._entries(echo.tokens, deltas)])
        return {"text": echo.text + "".join(delta.text for delta in deltas), "logprobs": logprobs}

    def _entries(self, prompt: list[int], deltas: Sequence[Delta]) -> Iterator[_Entry]:
        if prompt:
            yield _Entry(prompt[0])
            for token, score in zip(prompt[1:], deltas[0].token.prompt_scores, strict=True):
                yield _Entry(token, *score)
        for written in (delta.token for delta in deltas):
            if written.token != NO_TOKEN and (self._shows_end or written.finish != "stop"):
                yield _Entry(written.token, written.logprob, written.likeliest)

    def _logprobs(self, index: int, entries: list[_Entry]) -> dict[str, list[Any]]:
        offsets = []
        for entry in entries:
            offsets.append(self._chars.get(index, 0))
            chars = sum(byte & 0xC0 != 0x80 for byte in self._bytes(entry.token))
            self._chars[index] = offsets[-1] + chars
        return {
            "tokens": [spelled(self._bytes(entry.token)) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if e.logprob is None else self._top(e) for e in entries],
            "text_offset": offsets,
        }

    def _top(self, entry: _Entry) -> dict[str, float]:
        """Of two tokens that are spelled alike, the likelier one counts."""
        top: dict[str, float] = {}
        for token, logprob in entry.likeliest:
            top.setdefault(spelled(self._bytes(token)), logprob)
        return top
