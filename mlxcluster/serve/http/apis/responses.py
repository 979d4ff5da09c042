"""OpenAI's /v1/responses, which Codex and the Agents SDK speak."""

import itertools
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import APIRouter, Request, Response

from mlxcluster.lm.replies import Call, Piece, merged
from mlxcluster.serve.http.apis.parts import Event, Step, steps
from mlxcluster.serve.http.apis.responses_request import CUSTOM_INPUT, Custom, ResponsesBody
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.reply import Completions, Reply, event_stream, json_response
from mlxcluster.serve.http.service import Service

_ECHOED = {"tools", "tool_choice", "text", "reasoning"}


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def prepare(body: ResponsesBody) -> tuple["_Response", Completions]:
        completions = body.request().completions(service)
        return _Response(body, completions), completions

    @router.post("/responses")
    async def respond(request: Request) -> Response:
        response, completions = await service.prepare(request, ResponsesBody, prepare)
        reply = service.begin(request, completions)
        if response.is_streamed:
            numbers = itertools.count()
            events = (x | {"sequence_number": next(numbers)} async for x in response.events(reply))
            return event_stream(events, named=True)
        await reply.wait()
        return json_response(response.whole(reply))

    return router


class _Response:
    def __init__(self, body: ResponsesBody, completions: Completions) -> None:
        self.is_streamed = body.stream
        self._tools = {tool.full_name: tool for tool in body.flat_tools()}
        self._key = secrets.token_hex(12)
        self._output: list[dict[str, Any]] = []
        sampling = completions.requests[0]
        self._head = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": completions.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "instructions": body.instructions or None,
            "metadata": body.metadata,
            "max_output_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "parallel_tool_calls": body.parallel_tool_calls,
            "tools": [],
            "tool_choice": "auto",
            **body.model_dump(include=_ECHOED, by_alias=True, exclude_unset=True),
        }

    def whole(self, reply: Reply) -> dict[str, Any]:
        for part in merged(reply.choices[0].pieces):
            self._output.append(self._item(part, is_done=True))
        return self._finished(reply)

    async def events(self, reply: Reply) -> AsyncIterator[Event]:
        yield {"type": "response.created", "response": self._head}
        yield {"type": "response.in_progress", "response": self._head}
        try:
            async for step, piece in steps(reply):
                for event in self._events(step, piece):
                    yield event
        except Refusal as refusal:
            code = "server_error" if refusal.status >= 500 else "invalid_prompt"
            error = {"code": code, "message": str(refusal)}
            response = self._head | {"status": "failed", "output": self._output, "error": error}
        else:
            response = self._finished(reply)
        yield {"type": f"response.{response['status']}", "response": response}

    def _events(self, step: Step, piece: Piece) -> Iterator[Event]:
        if step == "ping":
            yield {"type": "response.in_progress", "response": self._head}
            return
        item = self._item(piece, is_done=step == "stop")
        place = {"output_index": len(self._output)}
        if step == "start":
            empty = item if piece.call else item | {"content": []}
            yield {"type": "response.output_item.added", **place, "item": empty}
        for name, fields in _inner_events(step, item):
            yield {"type": f"response.{name}", "item_id": item["id"], **place, **fields}
        if step == "stop":
            self._output.append(item)
            yield {"type": "response.output_item.done", **place, "item": item}

    def _item(self, piece: Piece, *, is_done: bool) -> dict[str, Any]:
        """The next of the output."""
        prefix = {"reasoning": "rs", "content": "msg", "arguments": "fc"}[piece.kind]
        status = "completed" if not piece.call or piece.call.is_whole else "incomplete"
        item = {
            "id": f"{prefix}_{self._key}{len(self._output)}",
            "status": status if is_done else "in_progress",
        }
        if piece.call:
            return item | self._call(piece.call, piece.text, is_done)
        if piece.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": piece.text}]
            return {**item, "type": "reasoning", "summary": [], "content": content}
        text = {"type": "output_text", "text": piece.text, "annotations": [], "logprobs": []}
        return {**item, "type": "message", "role": "assistant", "content": [text]}

    def _call(self, call: Call, arguments: str, is_done: bool) -> dict[str, Any]:
        tool = self._tools.get(call.name)
        fields = {"call_id": call.id, "name": tool.name if tool else call.name}
        if tool and tool.namespace:
            fields["namespace"] = tool.namespace
        if not isinstance(tool, Custom):
            return fields | {"type": "function_call", "arguments": arguments}
        text = json.loads(arguments).get(CUSTOM_INPUT) if is_done and call.is_whole else ""
        return fields | {
            "type": "custom_tool_call",
            "input": text if isinstance(text, str) else arguments,
        }

    def _finished(self, reply: Reply) -> dict[str, Any]:
        is_cut_off = reply.choices[0].deltas[-1].finish == "length"
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }
        return self._head | {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": self._output,
            "usage": usage,
        }


def _inner_events(step: Step, item: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The events about an item's text, each with its own fields."""
    if item["type"] == "function_call":
        if step == "delta":
            yield "function_call_arguments.delta", {"delta": item["arguments"]}
        elif step == "stop":
            yield "function_call_arguments.done", {key: item[key] for key in ("name", "arguments")}
    elif item["type"] == "custom_tool_call":
        if step == "stop":
            yield "custom_tool_call_input.delta", {"delta": item["input"]}
            yield "custom_tool_call_input.done", {"input": item["input"]}
    else:
        [part] = item["content"]
        fields: dict[str, Any] = {"content_index": 0}
        of_text = fields | {"logprobs": []} if "logprobs" in part else fields
        if step == "start":
            yield "content_part.added", fields | {"part": part}
        elif step == "delta":
            yield f"{part['type']}.delta", of_text | {"delta": part["text"]}
        else:
            yield f"{part['type']}.done", of_text | {"text": part["text"]}
            yield "content_part.done", fields | {"part": part}
