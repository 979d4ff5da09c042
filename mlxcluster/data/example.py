"""`Example`: one row, parsed into a conversation or a document."""

from dataclasses import dataclass
from typing import Any

from mlxcluster.data.messages import Message, said
from mlxcluster.data.rows import Row


@dataclass(frozen=True)
class Example:
    messages: list[Message]  # The whole conversation. Empty for a document.
    row: Row
    tools: list[dict[str, Any]] | None = None
    context: int = 0  # How many leading messages the data marks as the prompt.
    text: str | None = None  # A document, which has no roles.
    plain_prompt: str | None = None  # The prompt, where its cell was text and not a chat.
    gold: str | None = None  # An answer column beside a chat that ends with its own answer.
    rejected: list[Message] | None = None  # Of a preference: the worse answer to the same prompt.

    @classmethod
    def of(cls, prompt: str, reference: str | None, row: Row) -> "Example":
        """A prompt in plain text, perhaps with its answer."""
        messages = [{"role": "user", "content": prompt}]
        if reference is not None:
            messages.append({"role": "assistant", "content": reference})
        return cls(messages, row, context=1, plain_prompt=prompt)

    @property
    def prompt_messages(self) -> list[Message]:
        """The messages that a model is given to answer."""
        if self.text is not None:
            return [{"role": "user", "content": self.text}]
        if self.context:
            return self.messages[: self.context]
        is_answered = self.messages[-1]["role"] == "assistant"
        return self.messages[:-1] if is_answered else self.messages

    @property
    def prompt(self) -> str | list[Message]:
        """The prompt as the data gave it, text or chat, which is what users' rewards see."""
        if self.text is not None:
            return self.text
        return self.prompt_messages if self.plain_prompt is None else self.plain_prompt

    @property
    def reference(self) -> str | None:
        """The answer that follows the prompt: its content, and its tool calls as JSON."""
        if self.gold is not None:
            return self.gold
        following = self.messages[len(self.prompt_messages) :]
        answer = next((said(m) for m in following if m["role"] == "assistant"), "")
        return answer if answer.strip() else None

    @property
    def has_answer(self) -> bool:
        """Whether it has an answer for SFT to train on."""
        turns = [m for m in self.messages[self.context :] if m["role"] == "assistant"]
        is_answered = any(said(turn).strip() or "reasoning_content" in turn for turn in turns)
        return is_answered or self.text is not None
