"""OpenAI's /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field

from mlxcluster.lm import Tokenizer
from mlxcluster.lm.replies import Call, Effort, Piece, Reasoning, merged, text_of, tool_call
from mlxcluster.lm.template import REASONING, Message
from mlxcluster.serve.http.apis.choices import MAX_LOGPROBS, ChoicesBody, answer, spelled
from mlxcluster.serve.http.bodies import Body, Content, Items, Text
from mlxcluster.serve.http.chat_request import (
    ChatOptions,
    ChatRequest,
    Tool,
    ToolChoice,
    ToolName,
    past_call,
)
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.reply import Completions, Delta
from mlxcluster.serve.http.service import Service
from mlxcluster.serve.http.unsupported import unsupported


class _Function(Body):
    name: Text
    arguments: Text | dict[str, Any] = ""


class _Call(Body):
    id: Text = ""
    type: Literal["function"] = "function"
    function: _Function

    def plain(self) -> Message:
        return past_call(self.id, self.function.name, self.function.arguments)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: Text = ""
    reasoning: Text = Field("", validation_alias=AliasChoices(REASONING, "reasoning"))
    tool_calls: Items[_Call] = []
    tool_call_id: Text = ""
    name: Text = ""
    function_call: None = None
    audio: None = None

    def plain(self) -> Message:
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            message = f"A {self.role} message needs content, and can have no tool_calls."
            raise Refusal(400, message, param="messages")
        others = {
            REASONING: self.reasoning,
            "tool_calls": [call.plain() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        role = self.role.replace("developer", "system")
        given = {key: value for key, value in others.items() if value}
        return {"role": role, "content": self.content or self.refusal, **given}


class _Tool(Body):
    type: Literal["function"] = "function"
    function: Tool


class _Name(Body):
    name: ToolName


class _Named(Body):
    type: Literal["function"]
    function: _Name


class _Allowed(Body):
    mode: Literal["auto", "required"]
    tools: Items[_Named]


class _AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Body(ChoicesBody, ChatOptions):
    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: Items[_Tool] = []
    tool_choice: ToolChoice | _Named | _AllowedTools = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    web_search_options: Any = None

    def request(self) -> ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.web_search_options is not None:  # Even an empty one asks for a search.
            raise unsupported("web_search_options")
        if self.add_generation_prompt == self.continue_final_message:
            remedy = "It can only be the opposite of continue_final_message."
            raise unsupported("add_generation_prompt", remedy)
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        choice, only, parallel = self.tool_choice, None, self.parallel_tool_calls
        if isinstance(choice, _Named):
            only, parallel = [choice.function.name], False
            choice = "required"
        elif isinstance(choice, _AllowedTools):
            only = [tool.function.name for tool in choice.allowed_tools.tools]
            choice = choice.allowed_tools.mode
        return ChatRequest(
            messages=[message.plain() for message in self.messages],
            options=self,
            tools=[tool.function for tool in self.tools],
            tool_choice=choice,
            only_tools=only,
            parallel=parallel,
            schema=self.response_format.wanted(),
            reasoning=Reasoning.at(self.reasoning_effort),
            continues=self.continue_final_message,
            choices=self.n,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")

    def prepare(body: _Body) -> tuple[_Body, Completions]:
        reasons = service.assistant(body.model).format.reasons
        if body.reasoning_effort not in (None, "none") and not reasons:
            raise unsupported("reasoning_effort", "This model's template has no reasoning.")
        return body, body.request().completions(service)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        body, completions = await service.prepare(request, _Body, prepare)
        form = _ChatForm(service.tokenizer, body.logprobs)
        return await answer(service, request, completions, body, form)

    return router


class _ChatForm:
    id_prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, tokenizer: Tokenizer, with_logprobs: bool) -> None:
        self._tokenizer, self._with_logprobs = tokenizer, with_logprobs
        self._calls: dict[int, list[Call]] = defaultdict(list)  # Of each choice that has begun.

    def choice(self, index: int, deltas: Sequence[Delta], streamed: bool) -> dict[str, Any]:
        pieces = [piece for delta in deltas for piece in delta.pieces]
        pieces = pieces if streamed else merged(pieces)
        message: Message = {} if index in self._calls else {"role": "assistant"}
        begun = self._calls[index]
        calls = [_call(piece, piece.call, begun, streamed) for piece in pieces if piece.call]
        message["content"] = text_of(pieces, "content") or (None if calls and not streamed else "")
        if reasoning := text_of(pieces, "reasoning"):
            message[REASONING] = reasoning
        if calls:
            message["tool_calls"] = calls

        logprobs = {"content": self._logprobs(deltas)} if self._with_logprobs else None
        choice = {"delta" if streamed else "message": message, "logprobs": logprobs}
        has_called = deltas[-1].finish == "stop" and any(call.is_whole for call in begun)
        return {**choice, "finish_reason": "tool_calls" if has_called else deltas[-1].finish}

    def _logprobs(self, deltas: Sequence[Delta]) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            raw = self._tokenizer.token_bytes(token)
            return {"token": spelled(raw), "logprob": logprob, "bytes": list(raw)}

        return [
            entry(t.token, t.logprob) | {"top_logprobs": [entry(*other) for other in t.likeliest]}
            for t in (delta.token for delta in deltas if delta.token.finish != "stop")
        ]


def _call(piece: Piece, call: Call, begun: list[Call], streamed: bool) -> dict[str, Any]:
    """Only a call's first piece has its id and name. It joins those that have `begun`."""
    if call in begun[-1:]:
        return {"index": len(begun) - 1, "function": {"arguments": piece.text}}
    begun.append(call)
    place = {"index": len(begun) - 1} if streamed else {}
    return place | tool_call(call.id, call.name, piece.text)
