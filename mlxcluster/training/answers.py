"""Encoding examples for supervised training: token sequences and their loss masks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mlxcluster.data import Example
from mlxcluster.errors import InputError
from mlxcluster.lm.chat import Turn, all_trained, join_turns
from mlxcluster.lm.datum import Datum
from mlxcluster.lm.template import END_THINK, REASONING, Chat, Message
from mlxcluster.lm.tokenizer import LONGEST_TOKEN_CHARS, TooLong
from mlxcluster.training.prompts import PromptEncoder, blaming, context_of, with_system_prompt


@dataclass(frozen=True)
class Answered:
    example: Example
    data: list[Datum]

    @property
    def sequences(self) -> Sequence[Sequence[int]]:
        return [datum.tokens for datum in self.data]


@dataclass
class AnswerEncoder:
    """An answer is whole, unless `max_tokens` is given. A row that does not fit is skipped, or
    with a `max_length` keeps its first tokens, as in TRL."""

    prompts: PromptEncoder
    train_on: Literal["last", "assistant", "all"] | None = None
    max_tokens: int | None = None
    drop_reasoning: bool = False
    max_length: int | None = None

    def __post_init__(self) -> None:
        self.chats, self.tally = self.prompts.chats, self.prompts.tally
        self._context = context_of(self.chats.source)
        self._length = min(self.max_length or self._context, self._context)
        # What is to be cut may be of any length, and so may a prompt that has no tighter limit.
        self._limit = math.inf if self.max_length else self._context
        self._keeps_prompts = bool(self.max_length) and self.prompts.limit >= self._length - 1

    def __call__(self, example: Example) -> Answered | None:
        try:
            with blaming(example):
                data = self._data(example)
        except TooLong:
            self.tally.add(f"Rows that do not fit in {self.limits} are skipped", example)
            return None
        data = [datum for datum in data if any(datum.loss_mask)]
        if not data:
            self.tally.add("Rows with no answer are skipped", example)
        elif self.max_length and any(len(datum.tokens) > self._length for datum in data):
            data = self._first_tokens(data, example)
        return Answered(example, data) if data else None

    def nothing_fits(self) -> InputError:
        return InputError(
            f"No training row has an answer and fits in {self.limits}. Shorten the rows or "
            "--system-prompt, raise the limit, or pass a model with a longer context."
        )

    @property
    def limits(self) -> str:
        if self.max_length == self._length:
            return f"--max-length {self.max_length}"
        context = f"the model's context of {self._context} tokens"
        is_tighter = self.prompts.limit < self._context - (self.max_tokens or 1)
        return context + f", with a prompt of up to {self.prompts.limit}," * is_tighter

    def _first_tokens(self, data: list[Datum], example: Example) -> list[Datum]:
        length = self._length
        kept = [Datum(x.tokens[:length], x.loss_mask[:length]) for x in data if x.start < length]
        fate = "lose their end" if kept else "are skipped if their prompt fills it"
        self.tally.add(f"Rows over --max-length {length} {fate}", example)
        return kept

    def _data(self, example: Example) -> list[Datum]:
        enough = (self._length + 1) * LONGEST_TOKEN_CHARS if self.max_length else None
        if example.text is not None:
            return [all_trained(self._document(example, example.text[:enough]))]
        chat = with_system_prompt(example.messages, self.prompts.system_prompt)
        if self.drop_reasoning:
            chat = [_without_reasoning(message) for message in chat]
        if self._keeps_prompts:
            chat = [{**message, "content": message["content"][:enough]} for message in chat]
        if self.train_on == "all":
            return [all_trained(self.chats.transcript(chat, example.tools, self._limit))]
        ends = list(self._trained_turns(chat, example))
        ends = ends[-1:] if self.train_on == "last" else ends
        turns = []
        for end in ends:
            turns.append(turn := self._turn(chat[: end + 1], example))
            if len(turn.prompt) >= self._length:
                break
        return join_turns(turns)

    def _document(self, example: Example, text: str) -> list[int]:
        """With no chat template, control tokens in the text are taken as intended."""
        is_by_hand = self.chats.source.chat_template == ""
        if not is_by_hand and self.chats.tokenizer.has_controls(text):
            self.tally.add(
                "Text rows spell control tokens, which stay text without --chat-template none",
                example,
            )
        if self.prompts.system_prompt:
            self.tally.add("Text rows have no roles, and so get no system prompt", example)
        return self.chats.document(text, self._limit, controls=is_by_hand)

    def _trained_turns(self, chat: Chat, example: Example) -> Iterator[int]:
        """The assistant turns to train. An opening greeting is context, and is not trained."""
        spoken = next((i for i, m in enumerate(chat) if m["role"] in ("user", "tool")), 0)
        first = spoken + 1
        if self.train_on is None and example.context:
            first = max(first, example.context + len(chat) - len(example.messages))
        for i in range(first, len(chat)):
            says = any(chat[i].get(part) for part in ("content", REASONING, "tool_calls"))
            if chat[i]["role"] == "assistant" and says and chat[i].get("weight") != 0:
                yield i

    def _turn(self, chat: Chat, example: Example) -> Turn:
        if self.max_tokens:
            turn = self._cut_turn(chat, example, self.max_tokens)
        else:
            turn = self._whole_turn(chat, example)
        if turn.unused_opening:
            self.tally.add(
                f"The template ends a prompt with {turn.unused_opening[-60:]!r}, but begins some "
                "answers otherwise. --chat-template-kwargs (often enable_thinking) may make the "
                "two agree. Until then such rows are trained as it writes them",
                example,
            )
        return turn

    def _whole_turn(self, chat: Chat, example: Example) -> Turn:
        try:
            turn = self.chats.turn(chat, example.tools, self._limit)
            if self._keeps_prompts or len(turn.prompt) <= self.prompts.limit:
                return turn
        except TooLong:
            if not self.prompts.may_cut:
                raise
        # The prompt is cut to make room for its answer, but not to below half of the context.
        alone = [{"role": "user", "content": "?"}, chat[-1]]
        room = self._limit - len(self.chats.turn(alone, None, self._limit).answer)
        if room < min(self.prompts.limit, self._context // 2):
            raise TooLong
        history, _ = self.prompts.fit(chat[:-1], example, int(min(room, self.prompts.limit)))
        return self.chats.turn([*history, chat[-1]], example.tools, self._limit)

    def _cut_turn(self, chat: Chat, example: Example, max_tokens: int) -> Turn:
        """An answer that is cut loses its end token, so the model does not learn to stop there."""
        history, _ = self.prompts.fit(chat[:-1], example, self.prompts.limit)
        enough = chat[-1]["content"][: (max_tokens + 1) * LONGEST_TOKEN_CHARS]
        turn = self.chats.turn([*history, {**chat[-1], "content": enough}], example.tools)
        if len(turn.answer) > max_tokens:
            self.tally.add(f"Answers over --max-tokens {max_tokens} lose their end", example)
        return turn._replace(answer=turn.answer[:max_tokens])


def _without_reasoning(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    _, closing, said = message["content"].rpartition(END_THINK)
    kept = {key: value for key, value in message.items() if key != REASONING}
    return kept | {"content": said.lstrip("\n") if closing else said}
