"""Structured output: llguidance says which tokens may come next.

A grammar is text in llguidance's Lark syntax, so it travels with its request. A matcher's state
follows from the reply's tokens alone, so a request that is preempted or moved needs nothing more.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.errors import InputError

if TYPE_CHECKING:  # Training has no grammars, and should not wait for the import.
    from llguidance import LLMatcher, LLTokenizer

MAX_GRAMMAR_CHARS = 1 << 18
COMPILED_GRAMMARS = 64


class Matcher:
    """One reply's place in its grammar."""

    def __init__(self, matcher: "LLMatcher", end_tokens: Sequence[int]) -> None:
        self._matcher, self._consumed = matcher, 0
        # These are allowed only where the grammar may end.
        self.end_tokens = end_tokens

    def allowed(self, written: list[int], vocabulary: int) -> Host:
        """Whether each token may follow those `written`. After an `error`, it means nothing."""
        self._matcher.consume_tokens(written[self._consumed :])
        self._consumed = len(written)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)

    @property
    def error(self) -> str:
        return _reason(self._matcher.get_error())


class Grammars:
    """Compiles grammars for one tokenizer, on any thread, and keeps the latest."""

    def __init__(self, load_tokenizer: Callable[[], "LLTokenizer"]) -> None:
        self._tokenizer = functools.cache(load_tokenizer)  # A second's work, so on first use.
        self._compiled = functools.lru_cache(COMPILED_GRAMMARS)(self._compile)

    def check(self, grammar: str) -> None:
        """Raises `InputError` for one that cannot be used. It may take a second."""
        if len(grammar) > MAX_GRAMMAR_CHARS:
            raise InputError(
                f"The grammar has {len(grammar)} characters, and the limit is {MAX_GRAMMAR_CHARS}."
            )
        if error := self._compiled(grammar).get_error():
            raise InputError(f"{_reason(error)}.")

    def is_special(self, token: int) -> bool:
        """Whether a grammar must name it by its id, since no text matches it."""
        return self._tokenizer().is_special_token(token)

    def matcher(self, grammar: str) -> Matcher:
        return Matcher(self._compiled(grammar).deep_copy(), self._tokenizer().eos_tokens)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # A grammar with no first token fails only here.
        return matcher


def _reason(error: str) -> str:
    """Without the place in the grammar and its quotation, which mean nothing to a client."""
    line = error.partition("\n")[0]
    return line.rpartition("failed to compile JSON schema: ")[2][:300].rstrip(".:")
