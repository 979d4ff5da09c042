"""Examples as the tokens that the model will see."""

import array
import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlxcluster.data import Example, Message
from mlxcluster.errors import InputError
from mlxcluster.lm import ModelSource, Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    example: Example
    tokens: Sequence[int]


@dataclass
class PromptEncoder:
    """Counts the prompts that did not fit in `limit` tokens."""

    tokenizer: Tokenizer
    system_prompt: str
    limit: int
    may_cut: bool
    cut: int = 0
    skipped: int = 0

    def encode(self, examples: Iterable[Example], most: int | None = None) -> list[Prompt]:
        prompts: list[Prompt] = []
        for example in examples:
            if len(prompts) == most:
                break
            try:
                tokens, was_cut = self.tokenizer.encode_within(self._chat(example), self.limit)
            except InputError as error:
                raise InputError(f"{example.row.where}: {error}. Check its roles.") from error
            if tokens and (self.may_cut or not was_cut):
                prompts.append(Prompt(example, array.array("i", tokens)))
                self.cut += was_cut
            else:
                self.skipped += 1
        return prompts

    def report(self, *, has_prompts: bool) -> None:
        if not has_prompts:
            raise InputError(
                f"No prompt fits in {self.limit} tokens. Raise --max-prompt-tokens, or shorten "
                "--system-prompt or --max-tokens."
            )
        for count, fate in ((self.cut, "cut in the middle"), (self.skipped, "skipped")):
            if count:
                log.warning(f"Prompts over {self.limit} tokens are {fate}: {count} of them.")

    def _chat(self, example: Example) -> list[Message]:
        """A chat that brings its own system message keeps it."""
        chat = example.prompt_messages
        if self.system_prompt and chat[0]["role"] != "system":
            return [{"role": "system", "content": self.system_prompt}, *chat]
        return chat


def prompt_limit(source: ModelSource, max_prompt_tokens: int, max_tokens: int) -> int:
    if source.context_tokens is None:
        return max_prompt_tokens
    if max_tokens >= source.context_tokens:
        raise InputError(
            f"--max-tokens {max_tokens} leaves no room for a prompt in the {source.context_tokens} "
            f"tokens that {source.name} can hold. Lower it."
        )
    return min(max_prompt_tokens, source.context_tokens - max_tokens)


def fingerprint(prompts: Iterable[Prompt]) -> str:
    digest = hashlib.sha256()
    for prompt in prompts:
        digest.update(repr((list(prompt.tokens), prompt.example.reference)).encode())
    return digest.hexdigest()[:16]
