"""A chat as the text that a model's template makes of it, with nothing lost on the way.

Chats arrive in OpenAI's shape. Templates differ in what they expect of it, and most pass over
what they do not know without a word. So a template is asked both questions by experiment: each
part of a chat is tagged, and the tags are looked for in the text.
"""

import copy
import json
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple, TypeAlias

from mlxcluster.errors import InputError, first_line
from mlxcluster.lm.settings import NOT_VARIABLES, ChatSettings
from mlxcluster.lm.tokenizer import ESCAPE, Tokenizer

log = logging.getLogger(__name__)

Message: TypeAlias = dict[str, Any]
Chat: TypeAlias = Sequence[Message]
Tools: TypeAlias = list[dict[str, Any]] | None

THINK, END_THINK = "<think>", "</think>"
REASONING = "reasoning_content"
OTHER_TEMPLATE = "Pass a --chat-template that can, or another model"
ANCHOR = "zqanchorqz"  # Text to look for in what a template writes.
_WITHOUT_REASONING = "; or turn it on with --chat-template-kwargs, or pass --drop-reasoning"
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
# Keeps a template from seeing what it would strip. Unicode sets it aside for such uses.
_SHIELD = "\ufdd1"
_INDENT = re.compile(r"\n*(\t|  )")

_QUESTION: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": "!"}
_FUNCTION = {"name": "f", "arguments": {"x": 1}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
_RESULT: Message = {"role": "tool", "tool_call_id": "call00001", "name": "f", "content": "?"}


class TemplateError(InputError):
    """The template refuses a chat, or would leave a part of it out."""


class Dialect(NamedTuple):
    """How a template wants its messages spelled."""

    content_as_parts: bool = False
    arguments_as_text: bool = False
    system_in_first_turn: bool = False
    reasoning_key: str | None = REASONING  # None: between tags, in the content.


class Template:
    def __init__(self, tokenizer: Tokenizer, settings: ChatSettings, name: str) -> None:
        self._tokenizer = tokenizer
        self._variables = settings.template_variables
        reads_date = "strftime_now" in str(tokenizer.template)
        day = settings.template_date
        self._clock = _stopped_clock(day) if day and reads_date else ""
        self._words = set(re.findall(r"\w+", str(tokenizer.template).replace("\\n", " ")))
        self.is_plain = not tokenizer.template
        self.name = name
        self._dialect = Dialect()
        self._learn_dialect()
        if unused := [x for x in self._variables if not self.holds(x)]:
            log.warning(f"{name} never reads {' or '.join(unused)}. Check --chat-template-kwargs.")

    def holds(self, text: str) -> bool:
        return text in str(self._tokenizer.template)

    def reads(self, variable: str) -> bool:
        """False for one that it never names, or that is not the caller's to set."""
        return variable in self._words and variable not in NOT_VARIABLES

    def with_variables(self, variables: Mapping[str, Any]) -> "Template":
        """They take the place of the settings' own."""
        changed = copy.copy(self)
        changed._variables = {**self._variables, **variables}
        return changed

    def render(self, chat: Chat, tools: Tools, *, to_answer: bool) -> str:
        """With `to_answer`, the text ends where the assistant's next turn begins."""
        return self._render(chat, tools, to_answer, self._dialect)

    def check(self, chat: Chat, tools: Tools, *, to_answer: bool) -> None:
        """Refuse a chat of which the template would leave something out.

        Templates drop what the assistant thought in earlier turns by design, and that stands.
        """
        self._refuse(self._lost(chat, tools, to_answer, self._dialect))

    def check_turn(self, chat: Chat, tools: Tools) -> None:
        """The same of the prompt for the last turn, and of that turn."""
        of_prompt = self._lost(chat[:-1], tools, True, self._dialect)
        of_turn = self._lost(chat, tools, False, self._dialect, since=len(chat) - 1)
        self._refuse(list(dict.fromkeys(of_prompt + of_turn)))

    def after_turn(self, *, has_calls: bool) -> str:
        """What the template writes after an assistant's text, when another message follows."""
        turn, reply = (_CALL, _RESULT) if has_calls else (_ANSWER, _QUESTION)
        chat = [_QUESTION, {**turn, "content": ANCHOR}, reply]
        try:
            return self.render(chat, None, to_answer=False).partition(ANCHOR)[2]
        except TemplateError:
            return ""

    def to_export(self) -> str | None:
        """The template with the variables as its defaults, for programs that will pass none."""
        if not self._variables or self.is_plain:
            return None
        defaults = "".join(
            f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}"
            for name, value in self._variables.items()
        )
        return f"{defaults}\n{self._source(has_tools=False)}"

    def _refuse(self, lost: list[str]) -> None:
        if lost:
            way_out = _WITHOUT_REASONING if lost == ["reasoning"] else ""
            raise TemplateError(
                f"{self.name} cannot write this chat's {' or '.join(lost)}. "
                f"{OTHER_TEMPLATE}{way_out}."
            )

    def _source(self, *, has_tools: bool) -> str:
        """A few models have several templates, by name."""
        if not isinstance(found := self._tokenizer.template, dict):
            return found or ""
        return found["tool_use" if has_tools and "tool_use" in found else "default"]

    def _learn_dialect(self) -> None:
        def adopt_first(chats: Sequence[Chat], options: Sequence[dict[str, Any]]) -> None:
            for dialect in (self._dialect._replace(**option) for option in options):
                if any(self._writes_all(chat, dialect) for chat in chats):
                    self._dialect = dialect
                    return

        adopt_first([[_QUESTION, _ANSWER]], [{}, {"content_as_parts": True}])
        # Nothing else is worth asking of a template that fails on the simplest chat.
        self.check([_QUESTION], None, to_answer=True)
        system = {"role": "system", "content": "."}
        adopt_first([[system, _QUESTION]], [{}, {"system_in_first_turn": True}])
        adopt_first([[_QUESTION, _CALL]], [{}, {"arguments_as_text": True}])
        keys = [*_REASONING_KEYS, *[None] * self._goes_on_with_reasoning()]
        thoughtful = [[_QUESTION, {**turn, REASONING: "."}] for turn in (_ANSWER, _CALL)]
        adopt_first(thoughtful, [{"reasoning_key": key} for key in keys])

    def _goes_on_with_reasoning(self) -> bool:
        """Whether the prompt opens reasoning, and a turn that holds its own continues that."""
        prompt = self.render([_QUESTION], None, to_answer=True)
        if not prompt.rstrip().endswith(THINK):
            return False
        inline = self._dialect._replace(reasoning_key=None)
        chat = [_QUESTION, {**_ANSWER, REASONING: "."}]
        return self._render(chat, None, False, inline).startswith(prompt)

    def _writes_all(self, chat: Chat, dialect: Dialect) -> bool:
        try:
            return not self._lost(chat, None, chat[-1]["role"] != "assistant", dialect)
        except TemplateError:
            return False

    def _lost(
        self, chat: Chat, tools: Tools, to_answer: bool, dialect: Dialect, since: int = 0
    ) -> list[str]:
        """The parts that the text lacks, of the messages from `since` on."""
        parts: dict[str, str] = {}

        def tag(part: str) -> str:
            parts[found := f"zq{len(parts)}qz"] = part
            return found

        last = None if to_answer else len(chat) - 1
        tagged = [_tagged(chat[i], tag, is_answer=i == last) for i in range(since, len(chat))]
        if tools and not since:
            tools = [_renamed(tool, tag("tools")) for tool in tools]
        text = self._render([*chat[:since], *tagged], tools, to_answer, dialect)
        return list(dict.fromkeys(part for found, part in parts.items() if found not in text))

    def _render(self, chat: Chat, tools: Tools, to_answer: bool, dialect: Dialect) -> str:
        if self.is_plain:
            return _plain_text(chat, to_answer)
        if dialect.system_in_first_turn and len(chat) > 1 and chat[0]["role"] == "system":
            system, first, *rest = chat
            chat = [{**first, "content": f"{system['content']}\n\n{first['content']}"}, *rest]
        last = None if to_answer else len(chat) - 1
        messages = [_spelled(m, dialect, is_answer=i == last) for i, m in enumerate(chat)]
        try:
            template = self._clock + self._source(has_tools=bool(tools))
            text = self._tokenizer.apply_template(
                template, messages, tools, to_answer, self._variables
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateError(
                f"{self.name} cannot write this chat ({first_line(error)}). {OTHER_TEMPLATE}."
            ) from error
        # A template that prints a list has Python spell out the characters that are not printable.
        return text.replace(_SHIELD, "").replace(ascii(ESCAPE).strip("'"), ESCAPE)


def _stopped_clock(day: date) -> str:
    """Jinja that hides transformers' `strftime_now`, since a template is passed only plain data."""
    codes = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBdFHIjmMpSTyY"}
    codes |= {"%-d": str(day.day), "%e": f"{day.day:2}", "%-m": str(day.month)}
    replacements = "".join(f".replace({code!r}, {text!r})" for code, text in codes.items())
    return f"{{% macro strftime_now(format) %}}{{{{ format{replacements} }}}}{{% endmacro %}}\n"


def _spelled(message: Message, dialect: Dialect, *, is_answer: bool) -> Message:
    message = dict(message)
    if is_answer and message["role"] == "assistant" and _INDENT.match(message["content"]):
        message["content"] = _SHIELD + message["content"]  # Many trim it, which breaks code.
    if reasoning := message.pop(REASONING, None):
        if dialect.reasoning_key:
            message[dialect.reasoning_key] = reasoning
        else:
            message["content"] = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{message['content']}"
    if is_answer and not dialect.reasoning_key:
        # DeepSeek-R1's template opens the model's reasoning, yet strips it from every turn.
        message["content"] = message["content"].replace(END_THINK, f"</{_SHIELD}think>")
    if dialect.arguments_as_text and message.get("tool_calls"):
        message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
    if dialect.content_as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": text}}


def _tagged(message: Message, tag: Callable[[str], str], *, is_answer: bool) -> Message:
    message, role = dict(message), message["role"]
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_renamed(call, tag("tool calls")) for call in calls]
    if role != "assistant":
        message["content"] += tag("tool results" if role == "tool" else f"{role} messages")
    elif is_answer:
        thought, closing, said = message["content"].rpartition(END_THINK)
        if thought.replace(THINK, "").strip():
            thought += tag("reasoning")
        if said.strip():
            said += tag("text beside a tool call" if calls else "answer")
        message["content"] = thought + closing + said
        if message.get(REASONING, "").strip():
            message[REASONING] += tag("reasoning")
    return message


def _renamed(tool: dict[str, Any], suffix: str) -> dict[str, Any]:
    """A tool or a call of one, whose function may stand at its top."""
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": _renamed(tool["function"], suffix)}
    return {**tool, "name": f"{tool.get('name', '')}{suffix}"}


def _plain_text(chat: Chat, to_answer: bool) -> str:
    """With no template, messages are paragraphs, and an answer goes on from the last."""
    texts = [message["content"] for message in chat]
    if to_answer or chat[-1]["role"] != "assistant":
        return "\n\n".join(texts)
    prompt, answer = "\n\n".join(texts[:-1]), texts[-1]
    is_apart = prompt[-1:].isspace() or answer[:1].isspace()
    return prompt + answer if is_apart else f"{prompt} {answer}"
