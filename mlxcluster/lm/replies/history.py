"""An agent's chat, rearranged for a template that would refuse it as it is, or drop a part.

Agents send system messages in the middle of a chat, several calls in a turn, and text beside
them. Each is changed only where the template turns out not to take it.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from mlxcluster.lm.replies.formats import ID, NAME, SAMPLE_CALL, SAMPLE_TOOLS
from mlxcluster.lm.template import ANCHOR, REASONING, Chat, Message, Template, TemplateError, Tools

_USER: Message = {"role": "user", "content": "?"}
_SYSTEM: Message = {"role": "system", "content": "."}
_ANSWER: Message = {"role": "assistant", "content": "!"}
_CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL]}
_RESULT: Message = {"role": "tool", "tool_call_id": ID, "name": NAME, "content": "?"}
_NO_PARAMETERS = {"type": "object", "properties": {}}


class History:
    def __init__(self, template: Template) -> None:
        def text_of(*chat: Message, tools: Tools = None) -> str:
            try:
                template.check(chat, tools, to_answer=True)
                return template.render(chat, tools, to_answer=True)
            except TemplateError:
                return ""

        def with_call(**fields: Any) -> str:
            return text_of(_USER, _CALLER | fields, _RESULT, tools=SAMPLE_TOOLS)

        bare = [{"type": "function", "function": {"name": NAME}}]
        two_calls = _CALLER | {"tool_calls": [SAMPLE_CALL] * 2}
        self._takes_bare_tools = bool(text_of(_USER, tools=bare))
        self._takes_late_system = bool(text_of(_USER, _ANSWER, _USER, _SYSTEM))
        self._takes_repeats = bool(text_of(_USER, _USER))
        self._takes_parallel = bool(text_of(_USER, two_calls, _RESULT, _RESULT, tools=SAMPLE_TOOLS))
        self._takes_text = ANCHOR in with_call(content=ANCHOR)
        self._takes_both = bool(with_call(content=ANCHOR, **{REASONING: "."}))

    def fitted_tools(self, tools: Tools) -> Tools:
        if not tools or self._takes_bare_tools:
            return tools
        defaults = {"description": "", "parameters": _NO_PARAMETERS}
        return [tool | {"function": defaults | tool["function"]} for tool in tools]

    def fitted(self, chat: Chat) -> list[Message]:
        fitted: list[Message] = []
        for given, results in _with_results(chat):
            is_late = any(earlier["role"] != "system" for earlier in fitted[-1:])
            is_misplaced = given["role"] == "system" and is_late and not self._takes_late_system
            message = given | {"role": "user"} if is_misplaced else given
            if message.get("tool_calls"):
                fitted += self._with_calls(message, results)
            elif fitted and self._must_join(fitted[-1], message):
                joined = f"{fitted[-1]['content']}\n\n{message['content']}"
                fitted[-1:] = [fitted[-1] | {"content": joined}, *results]
            else:
                fitted += [message, *results]
        return fitted

    def _must_join(self, earlier: Message, message: Message) -> bool:
        if earlier["role"] != message["role"] or earlier.get("tool_calls"):
            return False
        return not (self._takes_late_system if message["role"] == "system" else self._takes_repeats)

    def _with_calls(self, message: Message, results: list[Message]) -> Iterator[Message]:
        calls = message["tool_calls"]
        # Most templates show no ids, so only the order tells a model which result is whose.
        place = {call["id"]: i for i, call in enumerate(calls)}
        names = {call["id"]: {"name": call["function"]["name"]} for call in calls}
        results = sorted(results, key=lambda x: place.get(x.get("tool_call_id"), len(calls)))
        results = [result | names.get(result.get("tool_call_id"), {}) for result in results]

        if message["content"] and not self._takes_text:
            yield {"role": "assistant", "content": message["content"]}
            message = message | {"content": ""}
        elif message["content"] and message.get(REASONING) and not self._takes_both:
            joined = f"{message[REASONING]}\n\n{message['content']}"
            message = message | {"content": "", REASONING: joined}
        if self._takes_parallel:
            yield from (message, *results)
            return
        for call, result in itertools.zip_longest(calls, results):
            if call:
                yield message | {"tool_calls": [call]}
                message = {"role": "assistant", "content": ""}
            if result:
                yield result


def _with_results(chat: Chat) -> list[tuple[Message, list[Message]]]:
    """Each message with the tools' results that follow it."""
    groups: list[tuple[Message, list[Message]]] = []
    for message in chat:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups
