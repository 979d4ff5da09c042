"""Examples as the prompts that a model is given, within its limits."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from mlxcluster.data import Example, Examples
from mlxcluster.errors import InputError
from mlxcluster.lm import ChatEncoder, ModelSource
from mlxcluster.lm.template import THINK, Chat, Tools
from mlxcluster.lm.tokenizer import TooLong
from mlxcluster.training.encoded import Tally

# For a model whose config names none.
USUAL_CONTEXT = 32768
LEAST_COMPLETION_TOKENS, MEASURED_REFERENCES = 128, 256


@dataclass(frozen=True)
class Prompt:
    example: Example
    tokens: Sequence[int]
    # Whether the template has begun the model's reasoning for it.
    opens_reasoning: bool = False

    @property
    def sequences(self) -> Sequence[Sequence[int]]:
        return [self.tokens]


@dataclass
class PromptEncoder:
    """Counts the prompts that did not fit in `limit` tokens."""

    chats: ChatEncoder
    system_prompt: str
    limit: int
    may_cut: bool = True
    tally: Tally = field(default_factory=Tally)
    tools_for: Callable[[Example], Tools] = field(default=attrgetter("tools"))

    def __call__(self, example: Example) -> Prompt | None:
        chat = with_system_prompt(example.prompt_messages, self.system_prompt)
        try:
            with blaming(example):
                _, tokens = self.fit(chat, example, self.limit)
        except TooLong:
            self.tally.add(f"Prompts over {self.limit} tokens are skipped", example)
            return None
        ending = self.chats.tokenizer.show(tokens[-16:])
        return Prompt(example, tokens, ending.rstrip().endswith(THINK))

    def fit(self, chat: Chat, example: Example, limit: int) -> tuple[Chat, list[int]]:
        """The chat and its tokens, cut to the limit if allowed. Otherwise raises TooLong."""
        tools = self.tools_for(example)
        try:
            return chat, self.chats.prompt(chat, tools, limit)
        except TooLong:
            if not self.may_cut:
                raise
        chat = self.chats.shortened(chat, tools, limit)
        self.tally.add(f"Prompts over {self.limit} tokens are cut in the middle", example)
        return chat, self.chats.prompt(chat, tools)

    def encode_all(self, examples: Iterable[Example]) -> list[Prompt]:
        """Encode those that fit, and report the rest. Raises if none fits."""
        if not (prompts := list(filter(None, map(self, examples)))):
            raise self.nothing_fits()
        self.tally.report()
        return prompts

    def nothing_fits(self) -> InputError:
        return InputError(
            f"No prompt fits in {self.limit} tokens. Raise --max-prompt-tokens, or shorten "
            "--system-prompt or --max-tokens."
        )


def with_system_prompt(chat: Chat, system_prompt: str) -> Chat:
    """A chat that brings its own system message keeps it."""
    if system_prompt and chat[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *chat]
    return chat


@contextlib.contextmanager
def blaming(example: Example) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{example.row.where}: {error}") from error


def context_of(source: ModelSource) -> int:
    return source.context_tokens or USUAL_CONTEXT


def prompt_limit(source: ModelSource, max_prompt_tokens: int | None, max_tokens: int) -> int:
    if source.context_tokens is None:
        return max_prompt_tokens or USUAL_CONTEXT
    if max_tokens >= source.context_tokens:
        raise InputError(
            f"--max-tokens {max_tokens} leaves no room for a prompt in the {source.context_tokens} "
            f"tokens that {source.name} can hold. Lower it."
        )
    return min(max_prompt_tokens or source.context_tokens, source.context_tokens - max_tokens)


def completion_limit(chats: ChatEncoder, examples: Examples, usual: int | None) -> int:
    """The default of --max-tokens: a task's `usual`, or else room for answers like the references.

    Their reasoning counts. One in a hundred may be longer, so that a freak does not set the limit.
    """
    most = max(1, context_of(chats.source) // 2)
    if usual:
        return min(usual, most)
    lengths = [0]
    for example in examples.sample(MEASURED_REFERENCES):
        if example.reference:
            reasoning = example.messages[-1].get("reasoning_content", "")
            lengths.append(chats.tokenizer.count(reasoning + example.reference, most))
    longest = sorted(lengths)[-1 - len(lengths) // 100]
    return min(max(LEAST_COMPLETION_TOKENS, math.ceil(1.25 * longest)), most)
