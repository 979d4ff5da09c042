"""Anthropic's /v1/messages, which Claude Code speaks."""

import json
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from mlxcluster.lm.replies import Piece, merged
from mlxcluster.serve.http.apis.messages_request import MessagesBody, signature
from mlxcluster.serve.http.apis.parts import Event, Step, steps
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.reply import Completions, Reply, event_stream, json_response
from mlxcluster.serve.http.service import Service

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def prepare(body: MessagesBody) -> tuple[MessagesBody, Completions]:
        return body, body.request().completions(service)

    def count(body: MessagesBody) -> int:
        return len(body.request().prompt(service).tokens)

    @router.post("/messages")
    async def create(request: Request) -> Response:
        body, completions = await service.prepare(request, MessagesBody, prepare)
        message = _Message(body, service.begin(request, completions))
        if body.stream:
            return event_stream(message.events(), named=True)
        return json_response(await message.whole())

    @router.post("/messages/count_tokens")
    async def count_tokens(request: Request) -> dict[str, int]:
        return {"input_tokens": await service.prepare(request, MessagesBody, count)}

    return router


def error_body(refusal: Refusal) -> dict[str, Any]:
    usual = "invalid_request_error" if refusal.status < 500 else "api_error"
    # Claude Code knows by these words that it should compact the chat.
    lead = "prompt is too long. " if refusal.code == "context_length_exceeded" else ""
    error = {"type": _ERRORS.get(refusal.status, usual), "message": f"{lead}{refusal}"}
    return {"type": "error", "error": error}


class _Message:
    def __init__(self, body: MessagesBody, reply: Reply) -> None:
        self._reply, self._max_tokens = reply, body.max_tokens
        self._shows_thinking = body.thinking.display != "omitted"
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": reply.model,
        }

    async def whole(self) -> dict[str, Any]:
        await self._reply.wait()
        content = [self._block(part) for part in merged(self._reply.choices[0].pieces)]
        return {**self._head, "content": content, **self._ending(), "usage": self._usage()}

    async def events(self) -> AsyncIterator[Event]:
        unfinished: Event = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": self._reply.prompt_tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": {**self._head, **unfinished, "usage": usage}}
        index = 0
        try:
            async for step, piece in steps(self._reply):
                for event in self._events(step, piece, index):
                    yield event
                index += step == "stop"
        except Refusal as refusal:
            yield error_body(refusal)
        else:
            yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield {"type": "message_stop"}

    def _events(self, step: Step, piece: Piece, index: int) -> Iterator[Event]:
        def delta(kind: str, **fields: str) -> Event:
            change = {"type": f"{kind}_delta", **fields}
            return {"type": "content_block_delta", "index": index, "delta": change}

        if step == "start":
            block = self._block(piece)
            yield {"type": "content_block_start", "index": index, "content_block": block}
        elif step == "stop":
            if piece.kind == "reasoning":
                yield delta("signature", signature=self._block(piece)["signature"])
            yield {"type": "content_block_stop", "index": index}
        elif step == "ping" or (piece.kind == "reasoning" and not self._shows_thinking):
            yield {"type": "ping"}
        elif piece.kind == "reasoning":
            yield delta("thinking", thinking=piece.text)
        elif piece.call:
            yield delta("input_json", partial_json=piece.text)
        else:
            yield delta("text", text=piece.text)

    def _block(self, part: Piece) -> dict[str, Any]:
        if call := part.call:
            arguments = json.loads(part.text or "{}")
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if part.kind == "content":
            return {"type": "text", "text": part.text}
        shown, hidden = (part.text, "") if self._shows_thinking else ("", part.text)
        return {"type": "thinking", "thinking": shown, "signature": part.text and signature(hidden)}

    def _ending(self) -> dict[str, Any]:
        [choice] = self._reply.choices
        if choice.deltas[-1].finish == "length":
            is_clamped = len(choice.deltas) < (self._max_tokens or 0)
            reason = "model_context_window_exceeded" if is_clamped else "max_tokens"
        elif any(piece.call and piece.call.is_whole for piece in choice.pieces):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if choice.transcript.stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": choice.transcript.stop}

    def _usage(self) -> dict[str, int]:
        """Here the cached tokens are no part of `input_tokens`."""
        reply = self._reply
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": reply.completion_tokens,
        }
