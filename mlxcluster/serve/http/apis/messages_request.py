"""The body of Anthropic's /v1/messages."""

import base64
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AliasChoices, BeforeValidator, Field

from mlxcluster.lm.replies import Effort, Reasoning, tool_call
from mlxcluster.lm.template import REASONING, Message
from mlxcluster.serve.http.bodies import BY_TYPE, Body, Items, Paragraphs, Stops, Text
from mlxcluster.serve.http.chat_request import Callers, ChatOptions, ChatRequest, Tool, ToolName
from mlxcluster.serve.http.refusal import Refusal

# Claude Code opens its system prompt with a line for Anthropic's billing. It is no instruction,
# and since it changes, no prefix could be cached behind it.
_BILLING = "x-anthropic-billing-header:"
_SIGNED = "mlxcluster:"


def signature(hidden: str) -> str:
    """Reasoning that is not shown travels in here, so that it comes back with the next turn."""
    return _SIGNED + base64.b64encode(hidden.encode()).decode()


def _blocks(raw: Any) -> Any:
    return [{"type": "text", "text": raw}] if isinstance(raw, str) else raw


class _Text(Body):
    type: Literal["text"]
    text: Text


class _Source(Body):
    type: Literal["text", "content"]
    text: Paragraphs = Field(validation_alias=AliasChoices("data", "content"))


class _Citations(Body):
    enabled: Literal[False] = False


class _Document(Body):
    type: Literal["document"]
    source: _Source
    title: Text = ""
    context: Text = ""
    citations: _Citations = _Citations()

    @property
    def text(self) -> str:
        return "\n\n".join(filter(None, [self.title, self.context, self.source.text]))


class _ToolReference(Body):
    """It loads a deferred tool."""

    type: Literal["tool_reference"]
    text: ToolName = Field(validation_alias=AliasChoices("tool_name", "name"))


class _ToolChange(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ToolReference


class _Thinking(Body):
    type: Literal["thinking"]
    thinking: Text
    signature: Text = ""

    @property
    def reasoning(self) -> str:
        if self.thinking or not self.signature.startswith(_SIGNED):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_SIGNED)).decode()
        except ValueError:
            raise Refusal(400, "A thinking block's signature is damaged.") from None


class _ToolUse(Body):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: dict[str, Any]


class _ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: Annotated[
        Items[Annotated[_Text | _Document | _ToolReference, BY_TYPE]], BeforeValidator(_blocks)
    ] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def plain(self) -> Message:
        text = "\n\n".join(block.text for block in self.content)
        content = f"Error: {text}" if self.is_error or self.status == "failed" else text
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


_Block: TypeAlias = _Text | _Document | _Thinking | _ToolUse | _ToolResult | _ToolChange
_Blocks: TypeAlias = Annotated[Items[Annotated[_Block, BY_TYPE]], BeforeValidator(_blocks)]


class _Format(Body):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _Output(Body):
    effort: Effort | None = None
    format: _Format | None = None
    task_budget: None = None


class _Message(Body):
    role: Literal["user", "assistant", "system"]
    content: _Blocks = []
    output_config: _Output = _Output()
    clear_at: Literal["never", "next_user_message"] = "never"

    def plain(self) -> Iterator[Message]:
        """Tools' results become messages of their own."""
        blocks = self.content
        yield from (block.plain() for block in blocks if isinstance(block, _ToolResult))
        texts = [block.text for block in blocks if isinstance(block, _Text | _Document)]
        thoughts = [block.reasoning for block in blocks if isinstance(block, _Thinking)]
        calls = [tool_call(x.id, x.name, x.input) for x in blocks if isinstance(x, _ToolUse)]
        if (thoughts or calls) and self.role != "assistant":
            message = "Only an assistant's message can have thinking or tool_use blocks."
            raise Refusal(400, message, param="messages")
        others = {REASONING: "\n\n".join(thoughts), "tool_calls": calls}
        given = {key: value for key, value in others.items() if value}
        if texts or given:
            yield {"role": self.role, "content": "\n\n".join(texts), **given}


class _Tool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: Text | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] = []
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Callers = ["direct"]

    def plain(self) -> Tool:
        description = self.description
        if self.input_examples:
            description = f"{description or ''}\n\nExamples: {json.dumps(self.input_examples)}"
        schema = self.input_schema
        return Tool(name=self.name, description=description, parameters=schema, strict=self.strict)


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Text = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Body):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: int | None = Field(default=None, ge=1, le=1 << 20)
    display: Literal["summarized", "omitted"] = "summarized"


class _Edit(Body):
    """Claude Code's, which asks that nothing be edited."""

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextManagement(Body):
    edits: Items[_Edit] = []


class MessagesBody(ChatOptions):
    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: Annotated[Items[_Text], BeforeValidator(_blocks)] = []
    stop_sequences: Stops = []
    tools: Items[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions = _ThinkingOptions()
    output_config: _Output = _Output()
    output_format: _Format | None = None
    context_management: _ContextManagement = _ContextManagement()
    stream: bool = False

    def request(self) -> ChatRequest:
        chat, choice = self._chat(), self.tool_choice
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        effort = next((config.effort for config in reversed(configs) if config.effort), None)
        is_on = {"enabled": True, "disabled": False, "adaptive": None}[self.thinking.type]
        format_ = self.output_config.format or self.output_format
        return ChatRequest(
            messages=chat,
            options=self.model_copy(update={"stop": [*self.stop_sequences, *self.stop]}),
            tools=[tool.plain() for tool in self._loaded_tools()],
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            only_tools=[choice.name] if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use and choice.type != "tool",
            schema=format_.schema_ if format_ else None,
            reasoning=Reasoning(is_on, effort),
            reasoning_tokens=self.thinking.budget_tokens,
            continues=chat[-1]["role"] == "assistant",
            clamps_max_tokens=True,
        )

    def _chat(self) -> list[Message]:
        last_user = max((i for i, x in enumerate(self.messages) if x.role == "user"), default=0)
        shown = (x for i, x in enumerate(self.messages) if x.clear_at == "never" or i > last_user)
        chat = [plain for message in shown for plain in message.plain()]
        if not chat:
            raise Refusal(400, "The messages are empty.", param="messages")
        texts = [block.text for block in self.system if not block.text.startswith(_BILLING)]
        system = "\n\n".join(texts)
        return [{"role": "system", "content": system}, *chat] if system else chat

    def _loaded_tools(self) -> list[_Tool]:
        is_loaded = {tool.name: not tool.defer_loading for tool in self.tools}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, _ToolChange):
                is_loaded[block.tool.text] = block.type == "tool_addition"
            elif isinstance(block, _ToolResult):
                is_loaded |= {x.text: True for x in block.content if isinstance(x, _ToolReference)}
        return [tool for tool in self.tools if is_loaded[tool.name]]
