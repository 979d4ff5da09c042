"""The routes that smolcluster's clients use, and our own chat page."""

from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from mlxcluster.lm.replies import text_of
from mlxcluster.serve.http.apis.chat_completions import ChatMessage
from mlxcluster.serve.http.bodies import Items, Text
from mlxcluster.serve.http.chat_request import ChatOptions, ChatRequest
from mlxcluster.serve.http.clients import Client
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.reply import Completions, Reply, event_stream
from mlxcluster.serve.http.service import Service
from mlxcluster.serve.plan import Plan

MAX_SESSIONS = 256
TEMPERATURE, TOP_P, TOP_K = 0.7, 0.9, 50

Chat = list[dict[str, Any]]


class _Body(ChatOptions):
    text: Text = ""
    messages: Items[ChatMessage] = []
    temperature: float = Field(TEMPERATURE, ge=0, le=2)
    decoding_strategy: Literal["greedy", "sampling", "top_p", "top_k"] | None = None
    session_id: Text = Field("", max_length=256)
    clamp_max_tokens: bool = False

    def options(self) -> ChatOptions:
        """A strategy picks the one setting that counts. With none, all that are given do."""
        top_p = self.top_p if "top_p" in self.model_fields_set else TOP_P
        changes: dict[str | None, dict[str, float]] = {
            None: {},
            "greedy": {"temperature": 0},
            "sampling": {"top_p": 1, "top_k": 0},
            "top_p": {"top_p": top_p, "top_k": 0},
            "top_k": {"top_p": 1, "top_k": self.top_k or TOP_K},
        }
        return self.model_copy(update=changes[self.decoding_strategy])


class _Session(NamedTuple):
    client: Client
    id: str


class _Sessions:
    """The chats of clients that send only their newest text. The context bounds each."""

    def __init__(self) -> None:
        self._chats: dict[_Session, Chat] = {}  # The least recently used first.

    def chat_for(self, session: _Session, body: _Body) -> Chat:
        if not (body.messages or body.text.strip()):
            raise Refusal(400, "Send text or messages.", param="text")
        chat = [message.plain() for message in body.messages]
        chat = chat or self._chats.get(session, [])
        is_new = body.text.strip() and not (body.messages and chat[-1]["content"] == body.text)
        return [*chat, {"role": "user", "content": body.text}] if is_new else chat

    def remember(self, session: _Session, chat: Chat, answer: str) -> None:
        """Room is made at the cost of the client that has the most."""
        if session.id:
            self._chats.pop(session, None)
            self._chats[session] = [*chat, {"role": "assistant", "content": answer}]
            if len(self._chats) > MAX_SESSIONS:
                counts = Counter(client.id for client, _ in self._chats)
                del self._chats[max(self._chats, key=lambda other: counts[other.client.id])]


def routes(service: Service) -> APIRouter:
    router, sessions, dispatcher = APIRouter(), _Sessions(), service.dispatcher

    async def begin(request: Request) -> tuple[Reply, _Session, Chat]:
        def prepare(body: _Body) -> tuple[Completions, _Session, Chat]:
            session = _Session(service.client_of(request), body.session_id)
            chat = sessions.chat_for(session, body)
            asked = ChatRequest(
                messages=chat, options=body.options(), clamps_max_tokens=body.clamp_max_tokens
            )
            return asked.completions(service), session, chat

        completions, session, chat = await service.prepare(request, _Body, prepare)
        return service.begin(request, completions), session, chat

    @router.post("/chat")
    async def chat(request: Request) -> Response:
        reply, session, chat = await begin(request)

        async def events() -> AsyncIterator[Any]:
            try:
                async for delta in reply:
                    rest = {"done": False, "model": reply.model, "checkpoint": reply.checkpoint}
                    if delta.reasoning:
                        yield {"token": "", "reasoning": delta.reasoning, **rest}
                    if delta.text:
                        yield {"token": delta.text, **rest}
            except Refusal as refusal:
                yield error_body(refusal, "/chat")
            else:
                sessions.remember(session, chat, text := reply.choices[0].text)
                yield {"token": "", "done": True, "full_text": text, **_figures(reply)}

        return event_stream(events())

    @router.post("/query")
    async def query(request: Request) -> dict[str, Any]:
        reply, session, chat = await begin(request)
        await reply.wait()
        sessions.remember(session, chat, text := reply.choices[0].text)
        return {"generated_text": text, "success": True, "error": None, **_figures(reply)}

    @router.get("/health")
    async def health() -> Response:
        healthy = dispatcher.plan is not None
        status = {"status": "ok" if healthy else "loading", "healthy": healthy}
        load = {"running": dispatcher.running, "queued": dispatcher.queued}
        return JSONResponse(status | load, 200 if healthy else 503)

    @router.get("/config")
    async def config() -> dict[str, Any]:
        settings, served, plan = service.settings, service.served, dispatcher.plan
        return {
            "model_name": served.names[0],
            "models": served.names,
            "parallel": settings.parallel,
            "dtype": dispatcher.dtype,
            "system_prompt": served.default.system_prompt,
            "max_new_tokens": settings.max_tokens,
            "decoding_strategy": "sampling",
            **{"temperature": TEMPERATURE, "top_p": 1.0, "top_k": 0, **served.sampling},
            "limits": {
                "context": served.context,
                "max_batch": settings.max_batch,
                "max_queue": settings.max_queue,
                "max_body_bytes": settings.max_body_bytes,
                "max_messages": settings.max_messages,
            },
            "nodes": [node(plan, rank) for rank in range(len(plan.offers))] if plan else [],
        }

    def node(plan: Plan, rank: int) -> dict[str, Any]:
        offer, share = plan.offers[rank], plan.shares[rank]
        return {
            "rank": rank,
            "name": offer.name,
            "backend": offer.backend,
            "device": offer.device,
            "layers": [share.blocks[0], share.blocks[-1]] if share.blocks else None,
            "embedding": share.ends,
            "weight_bytes": plan.weight_bytes(rank),
            "requests": dispatcher.requests_on(rank),
        }

    return router


def error_body(refusal: Refusal, path: str) -> dict[str, Any]:
    if path == "/query":
        return {"generated_text": "", "success": False, "error": str(refusal)}
    return {"error": str(refusal), "done": True}


def _figures(reply: Reply) -> dict[str, Any]:
    tokens, writing_s = reply.completion_tokens, reply.last_at - reply.first_at
    total_s = reply.last_at - reply.began_at
    return {
        "full_reasoning": text_of(reply.choices[0].pieces, "reasoning"),
        "model": reply.model,
        "checkpoint": reply.checkpoint,
        "total_time_ms": round(1000 * total_s, 1),
        "time_to_first_token_ms": round(1000 * (reply.first_at - reply.began_at), 1),
        "tokens_per_second": round((tokens - 1) / writing_s if writing_s else tokens / total_s, 2),
        "num_tokens": tokens,
        "finish_reason": reply.choices[0].deltas[-1].finish,
    }
