"""`Assistant`: the model's side of a chat with tools and reasoning.

prompt = assistant.prompt(chat, tools)
chat.append(assistant.parse(prompt, tokens_written_after(prompt.tokens)))
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from mlxcluster.errors import InputError
from mlxcluster.lm.chat import ChatEncoder
from mlxcluster.lm.replies.formats import NAME, SAMPLE_TOOLS, find_format
from mlxcluster.lm.replies.grammar import Constraints, ReplyGrammar
from mlxcluster.lm.replies.history import History
from mlxcluster.lm.replies.parser import ReplyParser, Start
from mlxcluster.lm.replies.pieces import as_message, tool_call
from mlxcluster.lm.replies.schemas import Schema
from mlxcluster.lm.template import ANCHOR, OTHER_TEMPLATE, Chat, Message, TemplateError, Tools

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_EFFORTS = get_args(Effort)
_USUAL_EFFORTS = ("low", "medium", "high")
_EFFORT = "reasoning_effort"
_SWITCHES = ("enable_thinking", "thinking")
_MARKER_TOKENS = 32  # Enough for any marker, even spelled in bytes.


class Reasoning(NamedTuple):
    """None leaves either to the template."""

    is_on: bool | None = None
    effort: Effort | None = None

    @classmethod
    def at(cls, effort: Effort | None) -> "Reasoning":
        return cls(effort != "none", effort) if effort else cls()


class Prompt(NamedTuple):
    tokens: list[int]
    tools: dict[str, Schema]  # Each one's parameters, by its name.
    start: Start
    may_reason: bool  # Whether the reply can still open its reasoning.


class Assistant:
    """Chats and tools have OpenAI's shape, but with a call's arguments as a dict."""

    def __init__(self, chats: ChatEncoder) -> None:
        self._chats, self._tokenizer = chats, chats.tokenizer
        self.format = find_format(chats.template, chats.tokenizer)
        self._history = History(chats.template)
        self._switches = [x for x in _SWITCHES if self._sample(x, True) != self._sample(x, False)]
        self._efforts = [effort for effort in _EFFORTS if self._takes(effort)]

    def prompt(
        self,
        chat: Chat,
        tools: Tools = None,
        reasoning: Reasoning = Reasoning(),  # noqa: B008
        variables: Mapping[str, Any] | None = None,
        *,
        continues: bool = False,
    ) -> Prompt:
        """With `continues`, the reply goes on from the assistant's message that ends the chat."""
        if tools:
            self._require_calls()
        variables = dict(variables or {})
        for name in _SWITCHES:
            if isinstance(variables.get(name), bool):
                reasoning = reasoning._replace(is_on=variables.pop(name))
        if unread := [name for name in variables if not self._chats.template.reads(name)]:
            raise InputError(f"{self._chats.template.name} has no variable {unread[0]!r:.80}.")
        chats = self._chats.with_variables(self._variables_for(reasoning) | variables)
        chat, tools = self._history.fitted(chat), self._history.fitted_tools(tools)
        functions = [tool["function"] for tool in tools or []]
        schemas = {function["name"]: function.get("parameters", {}) for function in functions}
        channels = self.format.channels

        if continues:
            said = chat[-1]["content"]
            is_open = said.rfind(channels.reasoning) > said.rfind(channels.reasoning_end)
            start: Start = "reasoning" if is_open else "content"
            return Prompt(chats.unfinished(chat, tools), schemas, start, may_reason=False)

        tokens = chats.prompt(chat, tools)
        tail = self._tokenizer.show(tokens[-_MARKER_TOKENS:]).rstrip()
        is_open = tail.endswith(channels.reasoning)
        # Where content has a header, all messages end as reasoning does.
        is_closed = tail.endswith(channels.reasoning_end) and not channels.content
        may_reason = self.format.reasons and not is_closed
        if reasoning.is_on is False and may_reason:
            if is_open or not self._can_switch_off:
                empty = channels.gap[:1] if is_open else channels.reasoning + channels.gap
                empty += channels.reasoning_end + channels.gap
                tokens += self._tokenizer.encode_continuation(empty)
            is_open = may_reason = False
        return Prompt(tokens, schemas, "reasoning" if is_open else "turn", may_reason)

    def next_prompt(self, prompt: Prompt, answers: Chat, limit: float = math.inf) -> Prompt:
        """What to append to a reply's tokens: its tools' results or a user's message.

        So a chat goes on without being rendered again, even if its template rewrites earlier turns.
        """
        reply: Message = {"role": "assistant", "content": ANCHOR}
        tools = None
        if answers[0]["role"] == "tool":
            answers = [x | {"tool_call_id": f"call{i:05}"} for i, x in enumerate(answers)]
            call = tool_call(answers[0]["tool_call_id"], answers[0]["name"], {"zqa": ANCHOR})
            reply, tools = reply | {"content": "", "tool_calls": [call]}, SAMPLE_TOOLS
        tokens = self._chats.between_turns(reply, answers, tools, limit)
        tail = self._tokenizer.show(tokens[-_MARKER_TOKENS:]).rstrip()
        is_open = tail.endswith(self.format.channels.reasoning)
        return prompt._replace(tokens=tokens, start="reasoning" if is_open else "turn")

    def check_turns(self, *, calls: bool, talk: bool) -> None:
        """Refuse a template for which `next_prompt` would lose a tool's or a user's text."""
        if calls:
            self._require_calls()
        for role in ["tool"] * calls + ["user"] * talk:
            answer = {"role": role, "name": NAME, "content": "zqanswerqz"}
            tokens = self.next_prompt(Prompt([], {}, "turn", False), [answer]).tokens
            if answer["content"] not in self._tokenizer.show(tokens):
                raise TemplateError(
                    f"{self._chats.template.name} cannot write a {role}'s message after the end "
                    f"token of the assistant's turn. {OTHER_TEMPLATE}."
                )

    def parser(self, prompt: Prompt, *, parallel: bool = True) -> ReplyParser:
        return ReplyParser(self.format, prompt.tools, prompt.start, parallel=parallel)

    def parse(self, prompt: Prompt, tokens: Sequence[int]) -> Message:
        """A finished reply, with or without its end token."""
        if tokens and tokens[-1] in self._tokenizer.end_tokens:
            tokens = tokens[:-1]
        text = self._tokenizer.spell(tokens, self.format.markers)
        return as_message(self.parser(prompt).feed(text, is_last=True))

    def grammar(
        self, prompt: Prompt, wanted: Constraints, is_special: Callable[[int], bool]
    ) -> str:
        """Empty if the reply is free. `is_special` says which tokens llguidance sees as no text."""
        is_limited = wanted.reasoning_tokens is not None and prompt.may_reason
        if wanted.schema is None and not wanted.holds_calls and not is_limited:
            return ""
        if prompt.start == "content":
            raise InputError("A message that is continued cannot be held to a schema or to calls.")
        grammar = ReplyGrammar(self.format, self._tokenizer.added_tokens, is_special)
        return grammar.text(prompt.start, prompt.may_reason, prompt.tools, wanted)

    def _require_calls(self) -> None:
        if not self.format.calls:
            raise TemplateError(
                f"{self._chats.template.name} has no tool calls that can be read. "
                f"{OTHER_TEMPLATE}, or leave the tools out."
            )

    @property
    def _can_switch_off(self) -> bool:
        return bool(self._switches) or "none" in self._efforts

    def _variables_for(self, reasoning: Reasoning) -> dict[str, Any]:
        """A template that lacks the effort gets the nearest one that it has."""
        is_on, effort = reasoning
        variables: dict[str, Any] = {} if is_on is None else dict.fromkeys(self._switches, is_on)
        if is_on is False:
            effort = "none"
        elif is_on and not effort and not self._switches and "none" in self._efforts:
            effort = "high"
        if effort and (known := [x for x in self._efforts if x != "none" or effort == "none"]):
            level = _EFFORTS.index(effort)
            variables[_EFFORT] = min(reversed(known), key=lambda x: abs(_EFFORTS.index(x) - level))
        return variables

    def _takes(self, effort: str) -> bool:
        """Some templates print any word, so an unusual one counts only if they name it."""
        template = self._chats.template
        is_named = template.holds(f"'{effort}'") or template.holds(f'"{effort}"')
        is_known = template.reads(_EFFORT) and (is_named or effort in _USUAL_EFFORTS)
        return is_known and self._sample(_EFFORT, effort) is not None

    def _sample(self, variable: str, value: Any) -> str | None:
        """A prompt with this value, unless the template refuses it."""
        template = self._chats.template.with_variables({variable: value})
        try:
            return template.render([{"role": "user", "content": "?"}], None, to_answer=True)
        except TemplateError:
            return None
