"""`ChatRequest`: what every chat API is translated to. Its answer is a `Reply` of pieces."""

import functools
import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, Field

from mlxcluster.errors import InputError
from mlxcluster.lm.replies import Constraints, Prompt, Reasoning, tool_call
from mlxcluster.lm.replies.patterns import TOOL_NAME
from mlxcluster.lm.template import Chat, Message
from mlxcluster.serve.http.bodies import Body, Items, Options, Text
from mlxcluster.serve.http.refusal import Refusal, invalid_schema
from mlxcluster.serve.http.reply import Completions
from mlxcluster.serve.http.service import Service

MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$", max_length=128)]
ToolChoice: TypeAlias = Literal["none", "auto", "required"]


def _includes_the_model(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError("This server runs no code, so a tool must allow direct calls")
    return callers


Callers = Annotated[Items[str], AfterValidator(_includes_the_model)]


class ChatOptions(Options):
    """The fields that all chat APIs take."""

    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None


class Tool(Body):
    name: ToolName
    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        function = self.model_dump(include={"name", "description", "parameters"}, exclude_none=True)
        return {"type": "function", "function": function}


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    messages: Chat
    options: ChatOptions
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    only_tools: Collection[str] | None = None  # Those that may be called, if not all.
    parallel: bool = True
    schema: dict[str, Any] | None = None
    reasoning: Reasoning = Reasoning()  # noqa: RUF009
    reasoning_tokens: int | None = None
    continues: bool = False  # The reply goes on from the last message.
    choices: int = 1
    logprobs: int | None = None
    clamps_max_tokens: bool = False  # To what the context leaves, where others get a refusal.

    def prompt(self, service: Service) -> Prompt:
        chat, variables = self.messages, self.options.chat_template_kwargs
        if self.continues and (chat[-1]["role"] != "assistant" or chat[-1].get("tool_calls")):
            raise Refusal(400, "Only an assistant's text can be continued.", param="messages")
        system_prompt = service.served.models[service.model_named(self.options.model)].system_prompt
        if system_prompt and not any(message["role"] == "system" for message in chat):
            chat = [{"role": "system", "content": system_prompt}, *chat]
        reasoning = self.reasoning
        if self.options.enable_thinking is not None:
            reasoning = reasoning._replace(is_on=self.options.enable_thinking)
        tools = [tool.for_template() for tool in self._offered_tools()]
        try:
            whole = json.dumps([chat, tools, variables], ensure_ascii=False)
            service.check_size(whole.encode().decode())
            return service.assistant(self.options.model).prompt(
                chat, tools, reasoning, variables, continues=self.continues
            )
        except InputError as error:
            raise Refusal(400, f"messages: {error}", param="messages") from None
        except UnicodeEncodeError:
            raise Refusal(400, "Text must not hold half of a surrogate pair.") from None
        except RecursionError:
            raise Refusal(400, "A tool or a call's arguments are nested too deeply.") from None

    def completions(self, service: Service) -> Completions:
        prompt, options = self.prompt(service), self.options
        assistant = service.assistant(options.model)
        if self.clamps_max_tokens and options.max_tokens:
            room = max(1, service.served.context - len(prompt.tokens))
            options = options.model_copy(update={"max_tokens": min(options.max_tokens, room)})
        try:
            wanted = self._constraints(options.max_tokens)
            grammar = assistant.grammar(prompt, wanted, service.grammars.is_special)
        except InputError as error:
            raise invalid_schema(error) from None
        return service.completions(
            [prompt.tokens],
            options,
            each=self.choices,
            logprobs=self.logprobs,
            continues=self.continues,
            grammar=grammar,
            parser=functools.partial(assistant.parser, prompt, parallel=self.parallel),
        )

    def _offered_tools(self) -> Sequence[Tool]:
        counts = Counter(tool.name for tool in self.tools)
        if len(counts) > MAX_TOOLS:
            raise Refusal(400, f"There may be at most {MAX_TOOLS} tools.", param="tools")
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise Refusal(400, f"Two tools are named {repeated[0]}.", param="tools")
        if unknown := [name for name in self.only_tools or () if name not in counts]:
            message = f"tool_choice names {unknown[0]}, which is not among the tools."
            raise Refusal(400, message, param="tool_choice")
        allowed = counts if self.only_tools is None else self.only_tools
        if self.tool_choice == "required" and not allowed:
            raise Refusal(400, "tool_choice asks for a call, but of no tool.", param="tool_choice")
        return self.tools if allowed and self.tool_choice != "none" else ()

    def _constraints(self, max_tokens: int | None) -> Constraints:
        tools, budget = self._offered_tools(), self.reasoning_tokens
        # A budget that leaves no room for an answer is not worth a grammar.
        if budget and max_tokens and budget + 1 >= max_tokens:
            budget = None
        return Constraints(
            schema=self.schema,
            must_call=self.tool_choice == "required",
            only=frozenset(self.only_tools) if tools and self.only_tools else None,
            strict=frozenset(tool.name for tool in tools if tool.strict),
            parallel=self.parallel,
            reasoning_tokens=budget,
        )


def past_call(id_: str, name: str, arguments: str | dict[str, Any]) -> Message:
    """Clients send back a call that broke off too, and templates take only objects."""
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    return tool_call(id_, name, parsed if isinstance(parsed, dict) else {"unparsed": arguments})
