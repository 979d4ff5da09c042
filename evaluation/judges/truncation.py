"""Noticing that a server cut a question to fit its context, which Ollama does in silence.

The only sign is `prompt_tokens`, and a low count proves nothing: the tokenizer may be efficient,
or the server may leave out what it had cached. So a question longer than any before it is sent
again with its text doubled. If the count does not grow, the server was at its limit. If it does,
questions up to twice as long are safe too, so that an evaluation needs only a few such probes.
"""

import asyncio
import math
import secrets
from collections.abc import Awaitable, Callable

from evaluation.geval import CRITERIA, question
from evaluation.judges.cost import size_of
from evaluation.judges.failures import REFUSED, TOO_LONG, Unrated
from mlxcluster.data import Message

# No context is shorter than this.
SAFE_TOKENS, SAFE_BYTES = 500, 3000
# A prompt that opens with a nonce is in no cache. This one takes at most 64 tokens.
NONCE_BYTES, NONCE_TOKENS = 32, 64
JITTER_TOKENS = 4  # A server may cut at the end of a word.

CountTokens = Callable[[list[Message]], Awaitable[int]]


class TruncationCheck:
    def __init__(self) -> None:
        self._safe_tokens, self._safe_bytes = SAFE_TOKENS, float(SAFE_BYTES)
        self._shortest_cut: dict[int, int] = {}  # Its bytes, by the count that was reported.
        self._is_needed = True
        self.restart()

    def restart(self) -> None:
        """Make a new lock, since a lock belongs to one event loop."""
        self._probing = asyncio.Lock()

    async def check(self, chat: list[Message], tokens: int, count: CountTokens) -> None:
        """Raise Unrated if the server, which reported `tokens` for this chat, cut it."""
        async with self._probing:
            try:
                limit = await self._limit_reached(chat, tokens, count)
            except Unrated as failure:
                if failure.may_pass:
                    raise
                # A server that rejects a long prompt does not cut one.
                self._is_needed = failure.reason == REFUSED
                return
        if limit:
            raise Unrated(f"the judge read only {limit:,} tokens of the question", TOO_LONG)

    async def _limit_reached(
        self, chat: list[Message], tokens: int, count: CountTokens
    ) -> int | None:
        size = size_of(chat)
        if not (self._is_needed and 0 < tokens <= size):  # A token is at least a byte.
            return None
        if size >= self._shortest_cut.get(tokens, math.inf):
            return tokens
        is_safe = tokens < self._safe_tokens and size <= self._safe_bytes
        if is_safe and tokens not in self._shortest_cut:
            return None

        system, text = (message["content"] for message in chat)
        doubled = await count(_uncached(system, f"{text}\n\n{text}"))
        was_cached = doubled > 2 * tokens + NONCE_TOKENS
        # Some servers keep half a context of what they cut, and a whole question may be as long.
        if was_cached or abs(doubled - tokens) <= JITTER_TOKENS:
            tokens = await count(_uncached(system, text))
        if not (tokens and doubled):
            return None
        if abs(doubled - tokens) > JITTER_TOKENS:
            self._safe_tokens = max(self._safe_tokens, doubled - JITTER_TOKENS, tokens + 1)
            self._safe_bytes = max(self._safe_bytes, size * max(1, doubled / tokens))
            return None
        shortest = await count(question(CRITERIA[-1], "", ""))
        if shortest >= tokens:
            self._is_needed = False  # It reports one count whatever it is sent.
            return None
        self._shortest_cut[tokens] = min(size, self._shortest_cut.get(tokens, size))
        return tokens


def _uncached(system: str, text: str) -> list[Message]:
    opening = f"{secrets.token_hex(NONCE_BYTES)} {system}"
    return [{"role": "system", "content": opening}, {"role": "user", "content": text}]
