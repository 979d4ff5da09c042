"""A conversation as tokens and a loss mask: for training, evaluation, `generate` and serving.

An assistant's turn is learned as the model would have had to write it: after the prompt that the
template makes of the chat up to there, and through the token that ends the turn. Many templates
rewrite a turn once another follows, for instance without its reasoning. So each turn is rendered
on its own, and turns share a sequence only where their tokens turn out to agree.
"""

import copy
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mlxcluster.lm.datum import Datum
from mlxcluster.lm.settings import ChatSettings
from mlxcluster.lm.source import ModelSource
from mlxcluster.lm.template import (
    ANCHOR,
    OTHER_TEMPLATE,
    Chat,
    Message,
    Template,
    TemplateError,
    Tools,
)
from mlxcluster.lm.tokenizer import LONGEST_TOKEN_CHARS, Tokenizer, TooLong

ELLIPSIS = " [...] "
_REPLY_END_TOKENS = 256  # More than any template writes after a call's last argument.
_RESULT_TAG = re.compile("(</?tool_response>)")


class Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]  # Through the token that ends it.
    # The end of the template's generation prompt, if the template writes the turn without that.
    unused_opening: str = ""


class ChatEncoder:
    """Control tokens such as `<|im_end|>` stay text wherever a chat holds them.

    Markers such as `<think>` do in users' and tools' messages. An assistant writes them itself,
    and a system prompt may tell it how.

    A method that takes a `limit` raises TooLong as soon as the text is known to be over it.
    """

    def __init__(self, source: ModelSource, settings: ChatSettings | None = None) -> None:
        settings = settings or ChatSettings()
        self.source = settings.applied_to(source)
        self.tokenizer = Tokenizer(self.source)
        if not self.tokenizer.template:
            name = f"{source.name}, with no chat template,"
        else:
            name = "--chat-template" if settings.chat_template else f"{source.name}'s chat template"
        self.template = Template(self.tokenizer, settings, name)

    def prompt(self, chat: Chat, tools: Tools = None, limit: float = math.inf) -> list[int]:
        """The tokens after which the assistant speaks."""
        chat, tools = self._escaped(chat, tools)
        tokens = self._encode(self.template.render(chat, tools, to_answer=True), limit)
        self.template.check(chat, tools, to_answer=True)
        return tokens

    def unfinished(self, chat: Chat, tools: Tools = None) -> list[int]:
        """The tokens after which the assistant goes on with the message that ends `chat`."""
        chat, tools = self._escaped(chat, tools)
        chat[-1]["content"] += ANCHOR
        self.template.check(chat, tools, to_answer=False)
        text = self.template.render(chat, tools, to_answer=False)
        return self._encode(text.rpartition(ANCHOR)[0], math.inf)

    def between_turns(
        self, reply: Message, answers: Chat, tools: Tools = None, limit: float = math.inf
    ) -> list[int]:
        """The tokens from the end token of a reply, through the answers, to the next reply.

        `reply` stands in for the model's own, and holds ANCHOR.
        """
        chat, tools = self._escaped([{"role": "user", "content": "?"}, reply, *answers], tools)
        text = self.template.render(chat, tools, to_answer=True).partition(ANCHOR)[2]
        tokens = self.tokenizer.encode_escaped(text, limit + _REPLY_END_TOKENS)
        ends = (i + 1 for i, token in enumerate(tokens) if token in self.tokenizer.stop_tokens)
        tokens = tokens[next(ends, len(tokens)) :]
        if len(tokens) > limit:
            raise TooLong
        return tokens

    def with_variables(self, variables: Mapping[str, Any]) -> "ChatEncoder":
        changed = copy.copy(self)
        escaped = _map_text(self.tokenizer.escape, dict(variables))
        changed.template = self.template.with_variables(escaped)
        return changed

    def shortened(self, chat: Chat, tools: Tools, limit: int) -> Chat:
        """The chat without the middle of its longest message, so that its prompt fits.

        Instructions usually stand at either end.
        """
        longest = max(range(len(chat)), key=lambda i: len(chat[i]["content"]))
        text, best = chat[longest]["content"], None
        fits, too_long = 0, min(len(text), limit * LONGEST_TOKEN_CHARS) // 2 + 1
        while too_long - fits > 1:
            kept = (fits + too_long) // 2
            cut = {**chat[longest], "content": text[:kept] + ELLIPSIS + text[-kept:]}
            shorter = [*chat[:longest], cut, *chat[longest + 1 :]]
            try:
                self.prompt(shorter, tools, limit)
                best, fits = shorter, kept
            except TooLong:
                too_long = kept
        if best is None:
            raise TooLong
        return best

    def turn(self, chat: Chat, tools: Tools = None, limit: float = math.inf) -> Turn:
        """The assistant's turn that ends `chat`."""
        chat, tools = self._escaped(chat, tools)
        prompt_text = self.template.render(chat[:-1], tools, to_answer=True)
        text = self.template.render(chat, tools, to_answer=False)
        unused_opening = ""
        if not text.startswith(prompt_text):
            opening, turn = self._after_history(prompt_text, chat, tools)
            text = prompt_text.removesuffix(opening) + turn
            unused_opening = "" if turn.startswith(opening) else opening
        # What follows the end of the turn is dropped, and so may lie past the limit.
        tokens, prompt = self._encode(text, limit + 16), self._encode(prompt_text, limit)
        self.template.check_turn(chat, tools)

        start, rest = common_length(prompt, tokens), text.removeprefix(prompt_text)
        if start < len(prompt) and rest[:1].isspace() and rest[0] == chat[-1]["content"][:1]:
            # The answer's indent has merged with the prompt's last line feed. No model that is
            # given this prompt could write that token.
            tokens, start = prompt + self.tokenizer.encode_continuation(rest), len(prompt)
        if self.tokenizer.stop_tokens.intersection(prompt[start:]):
            raise self._no_beginning()
        answer = self._through_end(tokens[start:], has_calls=bool(chat[-1].get("tool_calls")))
        if start + len(answer) > limit:
            raise TooLong
        return Turn(tokens[:start], answer, unused_opening)

    def transcript(self, chat: Chat, tools: Tools = None, limit: float = math.inf) -> list[int]:
        """The whole chat, as the template writes it once it is over, and its end token."""
        chat, tools = self._escaped(chat, tools)
        tokens = self._encode(self.template.render(chat, tools, to_answer=False), limit)
        self.template.check(chat, tools, to_answer=False)
        last = next((x for x in reversed(tokens) if self.tokenizer.show([x]).strip()), None)
        if chat[-1]["role"] == "assistant" and last not in self.tokenizer.stop_tokens:
            tokens.append(self._unwritten_ends[bool(chat[-1].get("tool_calls"))])
        if len(tokens) > limit:
            raise TooLong
        return tokens

    def document(self, text: str, limit: float = math.inf, *, controls: bool = False) -> list[int]:
        """Running text, between the model's start and end tokens and with no template."""
        tokenizer = self.tokenizer
        tokens = tokenizer.encode_escaped(text if controls else tokenizer.escape(text), limit)
        if tokens[: len(tokenizer.start_tokens)] != tokenizer.start_tokens:
            tokens = tokenizer.start_tokens + tokens
        if not tokenizer.stop_tokens.intersection(tokens[-2:]):
            tokens.append(tokenizer.eos_token)
        if len(tokens) > limit:
            raise TooLong
        return tokens

    def _after_history(self, prompt_text: str, chat: Chat, tools: Tools) -> tuple[str, str]:
        """What follows the history in the prompt, and what follows it once the turn is written.

        The history itself may differ between the two, and the prompt's is what the model is shown.
        Mistral's template, for one, moves the system prompt once the assistant has answered.
        """
        anchored = [*chat[:-2], {**chat[-2], "content": ANCHOR}, chat[-1]]
        asking = self.template.render(anchored[:-1], tools, to_answer=True)
        answered = self.template.render(anchored, tools, to_answer=False)
        opening, turn = asking.rpartition(ANCHOR)[2], answered.rpartition(ANCHOR)[2]
        if ANCHOR not in asking or ANCHOR not in answered or not prompt_text.endswith(opening):
            raise self._no_beginning()
        return opening, turn

    def _no_beginning(self) -> TemplateError:
        return TemplateError(
            f"{self.template.name} cannot show where an assistant's turn begins in this chat. "
            f"{OTHER_TEMPLATE}."
        )

    def _through_end(self, answer: list[int], *, has_calls: bool) -> list[int]:
        for i, token in enumerate(answer):
            if token in self.tokenizer.stop_tokens:
                return answer[: i + 1]
        return [*answer, self._unwritten_ends[has_calls]]

    @functools.cached_property
    def _unwritten_ends(self) -> dict[bool, int]:
        """For a template that does not close a turn, after text and after a tool call.

        GLM stops by opening the next message. Any other model is taught its own end token.
        """
        ends = {}
        for has_calls in (False, True):
            after = self.tokenizer.encode_escaped(self.template.after_turn(has_calls=has_calls))
            stops = (token for token in after if token in self.tokenizer.stop_tokens)
            ends[has_calls] = next(stops, self.tokenizer.eos_token)
        return ends

    def _encode(self, text: str, limit: float) -> list[int]:
        start = self.tokenizer.start_tokens if self.template.is_plain else []
        return start + self.tokenizer.encode_escaped(text, limit - len(start))

    def _escaped(self, chat: Chat, tools: Tools) -> tuple[list[Message], Tools]:
        copied: list[Message] = _map_text(self.tokenizer.escape, list(chat))
        for earlier, message in itertools.pairwise([{}, *copied]):
            if message["role"] in ("user", "tool"):
                text = message["content"]
                parts = _RESULT_TAG.split(text) if _is_tagged_result(message, earlier) else [text]
                parts[::2] = map(self.tokenizer.escape_markers, parts[::2])
                message["content"] = "".join(parts)
        return copied, _map_text(self.tokenizer.escape, tools)


def join_turns(turns: Iterable[Turn]) -> list[Datum]:
    """A chat's turns in as few sequences as will do: one, unless the template rewrites some."""
    data: list[Datum] = []
    for prompt, answer, _ in turns:
        earlier: list[bool] = []
        if data and prompt[: len(data[-1].tokens)] == data[-1].tokens:
            earlier = data.pop().loss_mask
        mask = earlier + [False] * (len(prompt) - len(earlier)) + [True] * len(answer)
        data.append(Datum(prompt + answer, mask))
    return data


def all_trained(tokens: list[int]) -> Datum:
    """But for the first token, which nothing predicts."""
    return Datum(tokens, [False] + [True] * (len(tokens) - 1))


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda x: x[0] == x[1], zip(a, b, strict=False)))


def _is_tagged_result(message: Message, earlier: Message) -> bool:
    """Some clients and data sets answer a call as the user, and Qwen's template expects that."""
    if message["role"] != "user" or earlier.get("role") != "assistant":
        return False
    has_called = earlier.get("tool_calls") or "<tool_call>" in earlier["content"]
    return bool(has_called and _RESULT_TAG.match(message["content"]))


def _map_text(f: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {_map_text(f, key): _map_text(f, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_text(f, item) for item in value]
    return f(value) if isinstance(value, str) else value
