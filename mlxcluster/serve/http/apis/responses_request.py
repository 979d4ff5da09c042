"""The body of OpenAI's /v1/responses. The server keeps nothing, so `input` is the whole chat."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mlxcluster.inference.json_schema import ANY_OBJECT
from mlxcluster.lm.replies import Effort, Reasoning, tool_call
from mlxcluster.lm.template import REASONING, Message
from mlxcluster.serve.http.bodies import BY_TYPE, Body, Items, Paragraphs, Text
from mlxcluster.serve.http.chat_request import (
    Callers,
    ChatOptions,
    ChatRequest,
    Tool,
    ToolChoice,
    ToolName,
    past_call,
)
from mlxcluster.serve.http.refusal import Refusal
from mlxcluster.serve.http.unsupported import unsupported

# A custom tool takes free text. Templates know only functions, so it is one with this argument.
CUSTOM_INPUT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}


class Named(Body):
    """A tool, or a mention of one."""

    name: ToolName
    namespace: ToolName | None = None

    @property
    def full_name(self) -> str:
        """The model sees no namespaces."""
        return f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name


class _Offered(Named):
    description: Text = ""
    allowed_callers: Callers = ["direct"]
    defer_loading: Literal[False] = False
    async_: Literal[False] = Field(default=False, alias="async")


class _Function(_Offered):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    output_schema: dict[str, Any] = {}
    strict: bool = False

    def plain(self) -> Tool:
        returns = f"It returns JSON of this schema: {json.dumps(self.output_schema)}"
        description = _paragraphs(self.description, returns if self.output_schema else "")
        return _tool(self.full_name, description, self.parameters, strict=self.strict)


class _CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"


class Custom(_Offered):
    type: Literal["custom"]
    format: _CustomFormat = _CustomFormat()

    def plain(self) -> Tool:
        if self.format.type == "grammar":
            raise unsupported("tools.format.grammar", "Describe the tool's input in words.")
        return _tool(self.full_name, self.description, _CUSTOM_PARAMETERS)


def _tool(name: str, description: str, parameters: Any, *, strict: bool = False) -> Tool:
    """Not validated again, since a name may be longer with its namespace."""
    fields = {"description": description or None, "parameters": parameters, "strict": strict}
    return Tool.model_construct(None, name=name, **fields)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


class _Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: Text = ""
    tools: Items[Annotated[_Function | Custom, BY_TYPE]]

    def members(self) -> Iterator[_Function | Custom]:
        """The first has the description, which would otherwise grow with their number."""
        for i, tool in enumerate(self.tools):
            description = _paragraphs("" if i else self.description, tool.description)
            yield tool.model_copy(update={"namespace": self.name, "description": description})


class _WebSearch(Body):
    """Known so that its refusal can tell Codex's users what to do."""

    type: Literal["web_search"]


class _Allowed(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[Named]


class _Message(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Paragraphs


class _Reasoning(Body):
    type: Literal["reasoning"]
    content: Paragraphs = ""
    summary: Paragraphs = ""


class _Call(Named):
    type: Literal["function_call", "custom_tool_call"]
    name: Text  # Whatever the model wrote.
    call_id: Text
    arguments: Text = ""
    input: Text = ""

    def plain(self) -> Message:
        if self.type == "function_call":
            return past_call(self.call_id, self.full_name, self.arguments)
        return tool_call(self.call_id, self.full_name, {CUSTOM_INPUT: self.input})


class _Output(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text = ""
    output: Paragraphs


def _items(raw: Any) -> Any:
    """Text is a user's message, and an item with no type is a message too."""
    if not isinstance(raw, list):
        return [{"type": "message", "role": "user", "content": raw}]
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in raw]


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def wanted(self) -> dict[str, Any] | None:
        if self.type == "json_schema" and self.schema_ is None:
            raise Refusal(400, "text.format needs a schema.", param="text.format.schema")
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": self.schema_}[self.type]


class _TextOptions(Body):
    format: _Format = _Format()
    verbosity: Literal["medium"] = "medium"


class _ReasoningOptions(Body):
    effort: Effort | None = None
    mode: Literal["standard"] = "standard"
    context: Literal["auto", "current_turn"] = "auto"
    experimental: None = None


class ResponsesBody(ChatOptions):
    input: Annotated[
        Items[Annotated[_Message | _Reasoning | _Call | _Output, BY_TYPE]],
        Field(min_length=1),
        BeforeValidator(_items),
    ]
    instructions: Text = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Items[Annotated[_Function | Custom | _Namespace | _WebSearch, BY_TYPE]] = []
    tool_choice: ToolChoice | _Allowed | Named = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Items[str] = []
    metadata: dict[str, Any] = {}
    stream: bool = False

    def request(self) -> ChatRequest:
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", "For log-probabilities, use /v1/chat/completions.")
        self.max_tokens = self.max_output_tokens or self.max_tokens
        choice, only, parallel = self.tool_choice, None, self.parallel_tool_calls
        if isinstance(choice, Named):
            only, parallel = [choice.full_name], False
            choice = "required"
        elif isinstance(choice, _Allowed):
            only = [tool.full_name for tool in choice.tools]
            choice = choice.mode
        return ChatRequest(
            messages=self._chat(),
            options=self,
            tools=[tool.plain() for tool in self.flat_tools()],
            tool_choice=choice,
            only_tools=only,
            parallel=parallel,
            schema=self.text.format.wanted(),
            reasoning=Reasoning.at(self.reasoning.effort),
        )

    def flat_tools(self) -> list[_Function | Custom]:
        flat: list[_Function | Custom] = []
        for tool in self.tools:
            if isinstance(tool, _Namespace):
                flat += tool.members()
            elif isinstance(tool, _WebSearch):
                remedy = (
                    'Leave that tool out. In Codex\'s config.toml, set web_search = "disabled".'
                )
                raise unsupported("web_search", remedy)
            else:
                flat.append(tool)
        return flat

    def _chat(self) -> list[Message]:
        """An assistant's reasoning, text and calls are items here, and one message in a chat."""
        chat: list[Message] = []
        if self.instructions:
            chat.append({"role": "system", "content": self.instructions})
        for item in self.input:
            if isinstance(item, _Output):
                chat.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif isinstance(item, _Message) and item.role != "assistant":
                role = item.role.replace("developer", "system")
                chat.append({"role": role, "content": item.content})
            else:
                if not chat or chat[-1]["role"] != "assistant":
                    chat.append({"role": "assistant", "content": ""})
                _extend(chat[-1], item)
        return chat


def _extend(turn: Message, item: _Message | _Reasoning | _Call) -> None:
    if isinstance(item, _Call):
        turn.setdefault("tool_calls", []).append(item.plain())
        return
    key, text = "content", item.content
    if isinstance(item, _Reasoning):
        key, text = REASONING, item.content or item.summary
    if text:
        turn[key] = _paragraphs(turn.get(key, ""), text)
